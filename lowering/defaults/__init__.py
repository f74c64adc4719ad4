"""Completes a job's parameters for one call's sizes."""

from dataclasses import replace

from roller.lowering.defaults.elementwise import elementwise_parameters
from roller.lowering.defaults.products import product_parameters
from roller.lowering.job import Job
from roller.lowering.symbols import Symbols
from roller.lowering.target import Target


def with_defaults(job: Job, target: Target, symbols: Symbols) -> Job:
    choose = product_parameters if job.products else elementwise_parameters
    return replace(job, parameters=choose(job, target, symbols))
