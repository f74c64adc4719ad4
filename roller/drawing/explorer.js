"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const stage = byId("stage");
const details = byId("details");
const state = { view: "control", step: data.passes.length - 1, zoom: null }; // a zoom of null fits the width

// Text goes in by textContent alone, so names from a Command stay text.
function append(parent, tag, text) {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

const currentGraph = () => data.passes[state.step][state.view];

function applyZoom(factor = 1) {
  const svg = stage.querySelector("svg");
  if (!svg) return;
  const { width, height } = svg.viewBox.baseVal;
  const fitted = Math.min(4 / 3, (stage.clientWidth - 32) / width);
  if (factor !== 1) state.zoom = Math.min(6, Math.max(0.1, (state.zoom ?? fitted) * factor));
  svg.style.width = `${width * (state.zoom ?? fitted)}px`;
  svg.style.height = `${height * (state.zoom ?? fitted)}px`;
}

function showBox(element) {
  const box = currentGraph().boxes[element.id];
  stage.querySelector(".selected")?.classList.remove("selected");
  element.classList.add("selected");
  details.replaceChildren();
  append(details, "h2", box.title);
  for (const [heading, lines] of box.sections) {
    if (heading) append(details, "h2", heading);
    for (const line of lines) append(details, "pre", line);
  }
}

function show(changes) {
  Object.assign(state, changes);
  const graph = currentGraph();
  const pass = data.passes[state.step];
  for (const button of byId("views").children) button.ariaCurrent = button.dataset.view === state.view;
  data.passes.forEach((each, step) => {
    const button = byId("passes").children[step];
    button.ariaCurrent = Boolean(graph) && step === state.step;
    button.lastChild.textContent = (each[state.view] ?? each.control).changes || "";
  });
  details.hidden = !graph;
  details.replaceChildren();
  append(details, "h2", pass.name);
  append(details, "p", pass.purpose);
  append(details, "p", "Click a box to see its transforms, its address and its assembly.");
  stage.innerHTML = graph?.svg ?? data.pictures[state.view] ?? "";
  if (state.view in data.texts) append(stage, "pre", data.texts[state.view]).className = state.view;
  applyZoom();
}

function goToStep(step) {
  if (step in data.passes) show({ step, view: currentGraph() ? state.view : "control" });
}

data.passes.forEach((pass, step) => {
  const button = append(byId("passes"), "button", pass.name);
  append(button, "span", "");
  button.dataset.pass = pass.name;
  button.onclick = () => goToStep(step);
});
for (const [name, value] of Object.entries(data.stats)) {
  append(byId("stats"), "dt", name);
  append(byId("stats"), "dd", value);
}
for (const button of byId("views").children) button.onclick = () => show({ view: button.dataset.view, zoom: null });

byId("smaller").onclick = () => applyZoom(0.8);
byId("larger").onclick = () => applyZoom(1.25);
byId("fit").onclick = () => {
  state.zoom = null;
  applyZoom();
};
onresize = () => applyZoom();
onkeydown = (event) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!direction || event.altKey || !currentGraph()) return;
  event.preventDefault();
  goToStep(state.step + direction);
};
stage.onclick = (event) => {
  const element = event.target.closest('[id^="box"]');
  if (element) showBox(element);
};
stage.onpointermove = (event) => {
  if (event.buttons === 1 && event.target.closest("svg")) stage.scrollBy(-event.movementX, -event.movementY);
};
stage.onwheel = (event) => {
  if (!event.ctrlKey || !stage.querySelector("svg")) return;
  event.preventDefault();
  applyZoom(Math.exp(-event.deltaY / 400));
};
show({});
