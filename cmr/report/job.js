
// A job's page.

const timeline = new Timeline();
let flameFocus = [];

const tinted = (stage, made) => styled(made, "--stage", `var(${stageColour(stage)})`);
const percent = (share) => `${Math.round(100 * share)}%`;
const track = (share) => div("track", styled(div(""), "width", `${100 * share}%`));

function figure([label, value, note, link]) {
  const parts = [span("muted", label), element("b", {}, value), note && span("muted", note)];
  const made = link ? element("a", { className: "figure", href: `#${link}` }, parts) : div("figure", parts);
  return keyed(label, made);
}

function header(job, live) {
  return element(
    "header", {},
    live && element("p", {}, element("a", { href: address("/") }, "All jobs")),
    element("h1", {}, state(job.state), job.headline),
    muted(`Started ${job.started} in ${job.workspace}`),
    div("figures", [...job.figures, job.cost.figure].map(figure)),
  );
}

function traceback({ detail, printed }) {
  const output = printed && div("printed", muted("What the task printed last"), element("pre", {}, printed));
  return div("traceback side-by-side", element("pre", {}, detail), output);
}

function standing({ failure, notes, running }) {
  const lines = notes.map((note) => element("p", {}, note));
  if (failure) return section("error", "Why it failed", traceback(failure), lines);
  const tasks = running.map(({ name, where, how_far, share }) => keyed(name, div(
    "measure", div("", name, " ", span("muted", where)), div("", share !== null && track(share)), div("muted", how_far),
  )));
  return lines.length + tasks.length && section("notes", "Now", lines, tasks);
}

function timeSpent({ steps, advice }) {
  const rows = steps.map(({ stage, label, where, time, share }) => keyed(label + where, tinted(stage, div(
    "measure", div("", label, " ", span("muted", where)), track(share), div("", `${time}, ${percent(share)}`),
  ))));
  return rows.length + advice.length && section(
    "steps", "Where the time went",
    advice.length && element("ul", { id: "advice" }, advice.map((line) => element("li", {}, line))),
    div("", rows),
    muted("This is the time of all slots together, sampled 50 times a second."),
  );
}

function flameGraph(root) {
  if (!root.seconds) return section("flame", "Profile", muted("No task that has committed spent time in your code."));
  const trail = [root];
  for (const name of flameFocus) trail.push(trail.at(-1).calls.find((call) => call.name === name) ?? trail.at(-1));
  const caption = ({ name, seconds }) => `${name}: ${seconds.toFixed(1)} s, ${percent(seconds / root.seconds)}`;
  const isWide = (call) => call.seconds >= trail.at(-1).seconds / 100;
  const draw = (call, path, share) => {
    const onclick = () => {
      flameFocus = path;
      redraw();
    };
    const className = call.calls.length ? "" : "line";
    const focus = trail[path.length + 1];
    const calls = focus && focus !== call ? [draw(focus, [...path, focus.name], 1)]
      : call.calls.filter(isWide).map((inner) => draw(inner, [...path, inner.name], inner.seconds / call.seconds));
    const made = div("call", element("button", { className, title: caption(call), onclick }, call.name), div("calls", calls));
    return keyed(call.name, styled(made, "width", `${100 * share}%`));
  };
  return section("flame", "Profile", element("p", {}, caption(trail.at(-1))), div("flame", draw(root, [], 1)),
    muted("Each box is a call, below its caller and as wide as its time. Choose one to zoom in, and the top one to zoom out."));
}

function graph(stages) {
  const [depths, levels] = [[], []];
  stages.forEach((stage, number) => {
    depths[number] = Math.max(-1, ...stage.parents.map((parent) => depths[parent])) + 1;
    const facts = [
      stage.parents.length > 1 && `After ${stage.parents.map((n) => n + 1).join(", ")}`,
      stage.tasks,
      stage.left && `Time left: ${stage.left}`,
      stage.read && `Read ${stage.read}`,
      stage.wrote && `Wrote ${stage.wrote}`,
    ];
    const card = div(
      "stage",
      element("h3", {}, stage.name, state(stage.state)),
      div("steps", stage.steps.map((step) => div("", step))),
      facts.map((line, n) => line && keyed(n, div("muted", line))),
    );
    (levels[depths[number]] ??= []).push(tinted(number, card));
    card.id = `stage-${number}`;
  });
  const columns = levels.map((cards) => div("level", cards));
  const pane = div("scrolls", div("graph", shape("svg", { class: "own" }), columns));
  return section("stages", "Stages", pane, levels[4] && div("muted sideways", "Scroll sideways for the later stages."));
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

function skew({ stage, title, caption, sizes, mean, keys }) {
  const height = (size) => (100 * size) / sizes[0];
  const width = sizes.length > 100 ? 1 : 0.85;
  const bars = sizes.map((size, x) =>
    shape("rect", { x, y: 100 - height(size), width, height: height(size) }));
  const line = shape("line", { x1: 0, x2: sizes.length, y1: 100 - height(mean), y2: 100 - height(mean) });
  const frame = { viewBox: `0 0 ${sizes.length} 100`, preserveAspectRatio: "none" };
  return tinted(stage, div("skew", element("h3", {}, title), div(
    "side-by-side",
    keys.length && table([["Key", "About", "It slows"], ...keys], "words"),
    div("", muted(caption), shape("svg", frame, ...bars, line)),
  )));
}

function failure(one) {
  const summary = element("summary", {}, one.message, " ", span("muted", `in ${one.where}`));
  return keyed(one.message, element("details", {}, summary, traceback(one)));
}

function bill({ summary, caveat, table: rows, dearest, amounts, small_print }) {
  const marked = rows.map(([name, ...cells]) => [name === dearest ? [name, " ", span("mark", "dearest")] : name, ...cells]);
  return section(
    "cost", "Cost", element("p", {}, summary), caveat && div("mark", caveat), table(marked),
    element("details", {}, element("summary", {}, "Requests, bytes and time"), table(amounts)),
    muted(small_print),
  );
}

function jobSections(job, live) {
  const { skipped } = job;
  return [
    header(job, live),
    standing(job),
    job.failures.length && section("failures", "Errors in attempts", job.failures.map(failure)),
    timeSpent(job),
    job.flame && flameGraph(job.flame),
    job.skew.length && section("skew", "Hot keys", job.skew.map(skew)),
    section("timeline", "Tasks by worker", div("own"),
      muted("Point at a task, or tap it, for its details. Drag sideways to zoom in.")),
    graph(job.stages),
    job.events.length && section("events", "What the engine did", table([["Stage", ""], ...job.events], "words")),
    skipped.length && section("skipped", `Skipped records: ${job.skipped_count.toLocaleString("en")}`,
      table([["Place", "Error", "Record"], ...skipped], "words"),
      skipped.length < job.skipped_count && muted("Job.skipped lists them all.")),
    bill(job.cost),
    job.counters.length + job.metrics.length && section("counters", "Counters", div(
      "side-by-side",
      job.counters.length && table([["From cmr.increment", ""], ...job.counters]),
      job.metrics.length && table([["The engine's", ""], ...job.metrics]),
    )),
  ];
}

// These depend on the page's layout, so they come after it.
function drawJob({ stages, timeline: history }) {
  if (!timeline.plot.isConnected) {
    document.querySelector("#timeline .own").append(timeline.legend, timeline.plot, timeline.zoomOut);
  }
  drawEdges(stages);
  timeline.show(history, stages);
}
