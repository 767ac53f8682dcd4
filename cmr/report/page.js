
const REFRESH_MILLISECONDS = 2000;
const main = document.querySelector("main");
const timeline = new Timeline();
const opened = new Set();
// A live page passes its token on in every link and request.
const token = new URLSearchParams({ token: new URLSearchParams(location.search).get("token") });

const div = (className, ...children) => element("div", { className }, ...children);
const muted = (text) => element("p", { className: "muted" }, text);
const state = (name) => element("span", { className: `state ${name}` }, name);
const section = (id, title, ...children) =>
  element("section", { id }, element("h2", {}, title), ...children);

function shape(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

function tinted(stage, made) {
  made.style.setProperty("--stage", `var(${stageColour(stage)})`);
  return made;
}

function table([headings, ...rows], className = "") {
  const row = (kind, cells) => element("tr", {}, cells.map((cell) => element(kind, {}, cell)));
  const body = rows.map((cells) => row("td", cells));
  return div("scrolls", element("table", { className }, row("th", headings), body));
}

function header(job, live) {
  const started = new Date(job.created * 1000).toISOString().slice(0, 19).replace("T", " ");
  return element(
    "header", {},
    live && element("p", {}, element("a", { href: `/?${token}` }, "All jobs")),
    element("h1", {}, state(job.state), job.headline),
    muted(`Started ${started} UTC in ${job.workspace}`),
    div("figures", [...job.figures, job.cost.figure].map(([label, value]) =>
      div("figure", element("span", { className: "muted" }, label), element("b", {}, value)))),
  );
}

function standing({ error, notes }) {
  const lines = notes.map((note) => element("p", {}, note));
  if (error) return section("error", "Why it failed", element("pre", {}, error), lines);
  return notes.length && section("notes", "Now", lines);
}

function graph(stages) {
  const [depths, levels] = [[], []];
  stages.forEach((stage, number) => {
    depths[number] = Math.max(-1, ...stage.parents.map((parent) => depths[parent])) + 1;
    const card = div(
      "stage",
      element("h3", {}, stage.name, state(stage.state)),
      div("steps", stage.steps.map((step) => div("", step))),
      stage.parents.length > 1 && div("muted", `After ${stage.parents.map((n) => n + 1).join(", ")}`),
      [stage.tasks, stage.read && `Read ${stage.read}`, stage.wrote && `Wrote ${stage.wrote}`]
        .map((line) => line && div("muted", line)),
    );
    (levels[depths[number]] ??= []).push(tinted(number, card));
    card.id = `stage-${number}`;
  });
  const columns = levels.map((cards) => div("level", cards));
  const pane = div("scrolls", div("graph", shape("svg", {}), columns));
  return section("stages", "Stages", pane, levels[4] && muted("Scroll sideways for the later stages."));
}

function drawEdges(stages) {
  const card = (number) => document.getElementById(`stage-${number}`);
  const middle = ({ offsetTop, offsetHeight }) => offsetTop + offsetHeight / 2;
  const edges = stages.flatMap(({ parents }, number) => parents.map((parent) => {
    const [from, to] = [card(parent), card(number)];
    const [left, right] = [from.offsetLeft + from.offsetWidth, to.offsetLeft - 2];
    const bend = `C${left + 20} ${middle(from)} ${right - 24} ${middle(to)} ${right} ${middle(to)}`;
    return shape("path", { d: `M${left} ${middle(from)}${bend}m-6 -4l6 4l-6 4` });
  }));
  document.querySelector(".graph svg").replaceChildren(...edges);
}

function skew({ stage, title, caption, sizes, mean }) {
  const height = (size) => (100 * size) / sizes[0];
  const width = sizes.length > 100 ? 1 : 0.85;
  const bars = sizes.map((size, x) =>
    shape("rect", { x, y: 100 - height(size), width, height: height(size) }));
  const line = shape("line", { x1: 0, x2: sizes.length, y1: 100 - height(mean), y2: 100 - height(mean) });
  const frame = { viewBox: `0 0 ${sizes.length} 100`, preserveAspectRatio: "none" };
  const chart = shape("svg", frame, ...bars, line);
  return tinted(stage, div("skew", element("h3", {}, title), muted(caption), chart));
}

function failure({ message, where, detail }) {
  const summary = element("summary", {}, message, " ", element("span", { className: "muted" }, `in ${where}`));
  const ontoggle = ({ target }) => (target.open ? opened.add(message) : opened.delete(message));
  return element("details", { open: opened.has(message), ontoggle }, summary, element("pre", {}, detail));
}

function jobSections(job, live) {
  const { cost, skipped } = job;
  const count = job.skipped_count.toLocaleString("en");
  return [
    header(job, live),
    standing(job),
    section("timeline", "Tasks by worker", timeline.legend, timeline.plot,
      muted("Point at a task for its details. Drag to zoom in, and double-click to zoom out.")),
    graph(job.stages),
    job.failures.length && section("failures", "Errors in attempts", job.failures.map(failure)),
    skipped.length && section("skipped", `Skipped records: ${count}`,
      table([["Place", "Error", "Record"], ...skipped], "words"),
      skipped.length < job.skipped_count && muted("Job.skipped lists them all.")),
    job.skew.length && section("skew", "Partition sizes", div("side-by-side", job.skew.map(skew))),
    section("cost", "Cost", element("p", {}, cost.summary), table(cost.table), muted(cost.small_print)),
    job.counters.length + job.metrics.length && section("counters", "Counters", div(
      "side-by-side",
      job.counters.length && table([["From cmr.increment", ""], ...job.counters]),
      job.metrics.length && table([["The engine's", ""], ...job.metrics]),
    )),
  ];
}

function listSections({ workspace, jobs }) {
  const rows = jobs.map((job) => [
    element("a", { href: `/jobs/${encodeURIComponent(job.id)}?${token}` }, job.id),
    job.name, state(job.state), job.tasks, job.time,
  ]);
  const list = table([["Job", "Name", "State", "Tasks", "Time"], ...rows], "words");
  return [
    element("h1", {}, workspace),
    section("jobs", "Jobs", rows.length ? list : muted("There are none yet.")),
  ];
}

function show(facts, live) {
  document.title = facts.jobs ? "cmr jobs" : `${facts.state}: job ${facts.id}`;
  const sections = facts.jobs ? listSections(facts) : jobSections(facts, live);
  const scrolled = [...main.querySelectorAll(".scrolls")].map((pane) => pane.scrollLeft);
  main.replaceChildren(...sections.filter(Boolean));
  main.querySelectorAll(".scrolls").forEach((pane, n) => (pane.scrollLeft = scrolled[n] ?? 0));
  if (facts.jobs) return;
  window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => {
    drawEdges(facts.stages);
    timeline.show(facts.timeline, facts.stages);
  };
  window.onresize();
}

async function follow(shown) {
  const trouble = element("section", { id: "error", hidden: true });
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    if (document.hidden) continue; // Each look costs requests.
    try {
      const reply = await fetch(`?facts&${token}`);
      const text = await reply.text();
      if (!reply.ok) throw new Error(text);
      if (text !== shown) show(JSON.parse((shown = text)), true);
      trouble.hidden = true;
    } catch (error) {
      Object.assign(trouble, { hidden: false, textContent: `This page is out of date: ${error.message}` });
      main.prepend(trouble);
    }
  }
}

const { live, facts } = JSON.parse(document.getElementById("data").textContent);
show(facts, live);
if (live) follow();
