"""Runs one thread of a kernel graph on symbols, so that two orders of the same work can be compared with no GPU."""

from roller.lowering import control
from roller.lowering.control import Register, View
from roller.ops.expr import evaluate, variables


class Replay:
    """`stores` and `tokens` list what the thread did, with every address a number and every value a term."""

    def __init__(self, body, symbols, terms, **ids):
        self.symbols, self.terms, self.variables = symbols, terms, ids
        self.registers, self.stores, self.tokens = {}, [], []
        self.run(body)

    def term(self, *parts):
        return self.terms.setdefault(parts, len(self.terms))

    def value(self, x):
        return int(evaluate(x, {n: self.symbols[n] if n[0] == "$" else self.variables[n] for n in variables(x)}))

    def read(self, operand, elements):
        if isinstance(operand, Register):
            return tuple(self.registers[operand.name, element] for element in operand.at(elements))
        if isinstance(operand, View):
            bounds = tuple(self.value(x) for bound in operand.bounds for x in bound)
            operand = (operand.memory.label, self.value(operand.offset), bounds)
        return (operand,) * len(elements)

    def write(self, register, elements, terms):
        self.registers.update(zip(((register.name, element) for element in elements), terms, strict=True))

    def run(self, body):
        for node in body:
            self.step(node)

    def step(self, node):
        match node:
            case control.Let():
                self.variables[str(node.variable)] = self.value(node.value)
            case control.Loop():
                for index in range(*map(self.value, (node.start, node.stop, node.step))):
                    self.variables[str(node.variable)] = index
                    self.run(node.body)
            case control.If():
                self.run(node.body if self.value(node.bound[0]) < self.value(node.bound[1]) else node.otherwise)
            case control.Role() | control.Issue():
                self.run(node.body if getattr(node, "first_wave", 0) == 0 else ())
            case control.Token():
                self.tokens.append((type(node), self.value(node.step)))
            case control.Settle():
                self.tokens.append(node)
            case control.Barrier():
                self.stores.append(node)
            case control.Copy(destination=View()):
                self.stores.append([self.read(end, node.elements) for end in (node.source, node.destination)])
            case control.Copy():
                places = enumerate(self.read(node.source, node.elements))
                self.write(node.destination, node.elements, (self.term("load", *place) for place in places))
            case control.Compute():
                self.compute(node)
            case control.Multiply():
                result, elements = node.use("result")
                operands = (*self.read(node.a, [0]), *self.read(node.b, [0]), self.variables["k.tile"])
                tile = self.term(*operands, self.variables["patch"])
                sums = zip(self.read(result, elements), elements, strict=True)
                self.write(result, elements, [self.term(tile, *total) for total in sums])

    def compute(self, node):
        arguments = [self.read(argument, node.elements) for argument in node.arguments]
        is_move = node.op == "convert" and node.arguments[0].dtype is node.result.dtype
        made = (self.term(node.op, *(x[i] for x in arguments)) for i in range(len(node.elements)))
        self.write(node.result, node.elements, arguments[0] if is_move else made)
