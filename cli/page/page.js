// The summary, the table and the details of one step, and what links them to the charts.

const profile = JSON.parse(byId("profile").textContent);
const kernelOf = ({ provider, name }) => printable(`${provider} ${name}`.trim());

let elapsed = 0;
const steps = profile.steps.map((step, index) => {
  const time = (step.microseconds ?? 0) * step.runs;
  const start = elapsed;
  elapsed += time;
  const { arithmetic, memory } = step.floor_us;
  const title = printable(step.operations.join(" + "));
  const nodes = step.labels.map(printable);
  return {
    ...step,
    index,
    start,
    time,
    title,
    nodes,
    floor: Math.max(arithmetic, memory) * step.runs,
    bound: arithmetic > memory ? "arithmetic" : "memory",
    operationsASecond: (1e6 * step.work.operations) / step.microseconds,
    words: [title, kernelOf(step.winner), ...nodes].join("\n").toLowerCase(),
  };
});
const slowest = steps.reduce((a, b) => (b.time > a.time ? b : a), steps[0]);
const timeOf = (step) => (step.microseconds === null ? "–" : asTime(step.time));

const view = { chosen: slowest, filter: "", order: steps };
const matches = (step) => step.words.includes(view.filter);

function showSummary() {
  document.title = `${printable(profile.model)} · Rabbet profile`;
  byId("model").textContent = printable(profile.model);
  if (profile.warning) Object.assign(byId("warning"), { hidden: false, textContent: `Warning: ${profile.warning}.` });
  const inputs = Object.entries(profile.inputs).map(([name, spec]) => `${printable(name)}: ${asSpec(spec)}`);
  const device = `${profile.device_model} (${profile.device}), ${profile.precision}`;
  byId("setting").textContent = `${device}\n${inputs.join(", ")}`;
  const [precision, peak] = Object.entries(profile.operations_per_second).sort((a, b) => b[1] - a[1])[0] ?? [];
  const copy = `${asBytes(profile.bytes_per_second)}/s`;
  const figures = [
    ["Whole call", asTime(profile.call_us), "back to back"],
    ["Sum of steps", asTime(profile.steps_us), `${steps.length}, each alone`],
    ["Floor", asTime(profile.floor_us), `${asShare(profile.floor_us, profile.call_us)} of the call`],
    ["Device rates", ...(peak ? [`${asFlop(peak)}/s`, `in ${precision}, and ${copy}`] : [copy, "of a copy"])],
    ["Activations", asBytes(profile.activation_bytes), `${asBytes(profile.constant_bytes)} of constants`],
  ];
  for (const [name, value, note] of figures) {
    const figure = html("dd", {}, html("b", {}, value), html("small", {}, note));
    byId("summary").append(html("div", {}, html("dt", {}, name), figure));
  }
}

function barOf(step) {
  const part = (time) => html("i", { style: `width: ${(100 * time) / slowest.time || 0}%` });
  return html("div", { class: `bar ${step.bound}` }, part(step.time), part(Math.min(step.floor, step.time)));
}

function nodesOf({ nodes }) {
  return html("bdi", { dir: "ltr" }, nodes.length > 1 ? `${nodes[0]} +${nodes.length - 1}` : (nodes[0] ?? ""));
}

// A click on a heading sorts by `rank`, largest first.
const columns = [
  { name: "#", width: "42px", kind: "number muted", cell: (step) => step.index + 1, rank: (step) => -step.index },
  { name: "Operations", width: "22%", cell: (step) => step.title },
  { name: "Nodes", width: "auto", kind: "code muted tail", cell: nodesOf },
  { name: "Runs on", width: "84px", cell: (step) => step.winner.provider },
  { name: "Time", width: "70px", kind: "number", cell: timeOf, rank: (step) => step.time },
  { name: "Floor", width: "70px", kind: "number muted", cell: (step) => asTime(step.floor) },
  { name: "Gap to the floor", width: "130px", cell: barOf, rank: (step) => step.time - step.floor },
];
const rows = steps.map((step) => {
  const cells = columns.map(({ kind = "", cell }) => html("td", { class: kind }, cell(step)));
  return html("tr", { "data-step": step.index }, ...cells);
});

function showHeadings() {
  const headings = byId("steps").tHead.rows[0];
  for (const { name, width, kind = "", rank } of columns) {
    const heading = html("th", { class: kind.includes("number") ? "number" : "", style: `width: ${width}` });
    heading.append(rank ? html("button", { title: "Sort" }, name) : name);
    headings.append(heading);
    if (!rank) continue;
    heading.addEventListener("click", () => {
      for (const other of headings.cells) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", "other");
      view.order = [...steps].sort((a, b) => rank(b) - rank(a));
      showRows();
      byId("scroller").scrollTop = 0;
    });
  }
}

function showRows() {
  const shown = view.order.filter(matches);
  byId("steps").tBodies[0].replaceChildren(...shown.map((step) => rows[step.index]));
  const time = shown.reduce((sum, step) => sum + step.time, 0);
  byId("selection").textContent = view.filter
    ? `${shown.length} of ${steps.length} take ${asTime(time)}, ${asShare(time, profile.steps_us)} of the sum`
    : "Click one, or use ↑ and ↓";
}

function markSteps() {
  for (const mark of document.querySelectorAll("[data-step]")) {
    const step = steps[mark.dataset.step];
    mark.classList.toggle("chosen", step === view.chosen);
    mark.classList.toggle("dimmed", !matches(step));
  }
}

function candidateRow(candidate, step) {
  const { microseconds, provider, name } = candidate;
  const sameWork = !candidate.step || candidate.step === step.id;
  const kernel = provider === "split" ? `split after operation ${name}` : kernelOf(candidate);
  const text = sameWork ? kernel : `${kernel}, with the next step`;
  const best = step.winner.microseconds;
  return html(
    "tr",
    {},
    html("td", { class: "code", title: text }, candidate === step.winner ? html("b", {}, text) : text),
    html("td", { class: "number" }, microseconds ? asTime(microseconds) : ""),
    html("td", { class: "number" }, microseconds && best && sameWork ? `${(microseconds / best).toFixed(2)}×` : ""),
  );
}

function factsOf(step) {
  const { work, floor_us: floors, microseconds } = step;
  if (microseconds === null) return [["Time", "On the host, and not timed"]];
  const against = (floor, amount, rate) => `${amount} at ${rate}/s (${asShare(floor, microseconds)})`;
  const runs = step.runs > 1 ? ` for ${step.runs} runs` : "";
  const facts = [["Time", `${asTime(step.time)}${runs}, ${asShare(step.time, profile.steps_us)} of the sum`]];
  if (work.operations > 0)
    facts.push(["Arithmetic", against(floors.arithmetic, asFlop(work.operations), asFlop(step.operationsASecond))]);
  facts.push(["Memory", against(floors.memory, asBytes(work.bytes), asBytes((1e6 * work.bytes) / microseconds))]);
  if (step.winner.workspace_bytes > 0) facts.push(["Workspace", asBytes(step.winner.workspace_bytes)]);
  return facts;
}

function showDetails(step) {
  const ranked = [step.winner, ...step.others.filter(({ rejection }) => !rejection)];
  const refused = [...step.others, ...step.declined].filter(({ rejection }) => rejection);
  const reasons = refused.map((candidate) => `${kernelOf(candidate)}: ${printable(candidate.rejection)}`);
  const list = (name, lines) =>
    lines.length > 0 ? [html("h3", {}, name), html("p", { class: "code" }, lines.join("\n"))] : [];
  byId("details").replaceChildren(
    html("h2", {}, `${step.index + 1}. ${step.title}`),
    html("dl", {}, ...factsOf(step).flatMap(([name, fact]) => [html("dt", {}, name), html("dd", {}, fact)])),
    ...list("Tensors", [`${step.inputs.map(asSpec).join(", ")} → ${step.outputs.map(asSpec).join(", ")}`]),
    html("h3", {}, `Candidates (${step.decision})`),
    html("table", {}, ...ranked.map((candidate) => candidateRow(candidate, step))),
    ...list("Nodes", step.nodes),
    ...list("Rejected or declined", reasons),
  );
}

function choose(step) {
  view.chosen = step;
  showDetails(step);
  markSteps();
  // Only the table scrolls: the page stays where the pointer is.
  const [row, scroller] = [rows[step.index], byId("scroller")];
  const top = row.offsetTop - byId("steps").tHead.offsetHeight;
  const bottom = row.offsetTop + row.offsetHeight;
  const inView = top >= scroller.scrollTop && bottom <= scroller.scrollTop + scroller.clientHeight;
  if (row.isConnected && !inView) scroller.scrollTop = top - 4 * row.offsetHeight;
}

function drawCharts() {
  for (const draw of [drawTimeline, drawRoofline, drawMemory]) draw(profile, steps);
  markSteps();
}

const stepAt = (event) => steps[event.target.closest?.("[data-step]")?.dataset.step];

function showTip(event) {
  const [tip, step] = [byId("tip"), stepAt(event)];
  tip.hidden = !step || !event.target.closest("svg");
  if (tip.hidden) return;
  const times = `${timeOf(step)}, floor ${asTime(step.floor)}`;
  tip.textContent = [`${step.index + 1}. ${step.title}`, times, ...step.nodes.slice(0, 1)].join("\n");
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - 440))}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

addEventListener("resize", drawCharts);
addEventListener("pointermove", showTip);
addEventListener("click", (event) => stepAt(event) && choose(stepAt(event)));
addEventListener("keydown", (event) => {
  const shown = view.order.filter(matches);
  const next = shown[shown.indexOf(view.chosen) + { ArrowUp: -1, ArrowDown: 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  choose(next);
});
byId("filter").addEventListener("input", (event) => {
  view.filter = event.target.value.toLowerCase();
  showRows();
  markSteps();
});

showSummary();
showHeadings();
showRows();
drawCharts();
if (slowest) choose(slowest);
