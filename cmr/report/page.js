
// Showing facts, and on a live page asking for them again and again.

const REFRESH_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 4000;
const GIVE_UP_MILLISECONDS = 120000;
const main = document.querySelector("main");
const stale = document.getElementById("stale");
let { live, facts } = JSON.parse(document.getElementById("data").textContent);
let [updated, latestAsked, pressed] = [new Date(), 0, false];

function option(name) {
  return new URLSearchParams(location.search).get(name) ?? "";
}

// A live page passes its token on in every link and request.
function address(path, options = {}) {
  return `${path}?${new URLSearchParams({ ...options, token: option("token") })}`;
}

function problemSections({ problem }) {
  const back = location.pathname !== "/" && element("a", { href: address("/") }, "All jobs");
  return [element("section", { id: "problem" }, element("h1", {}, problem), element("p", {}, back))];
}

function redraw() {
  document.title = facts.id ? `${facts.state}: job ${facts.id}` : "cmr jobs";
  const sections = facts.id ? jobSections : facts.jobs ? listSections : problemSections;
  patchChildren(main, sections(facts, live).filter(Boolean));
  if (facts.id) drawJob(facts);
}

function outOfDate(why) {
  stale.textContent = `This page is out of date: ${why} It was last updated at ${updated.toLocaleTimeString()}.`;
  stale.hidden = false;
}

async function refresh() {
  const asked = ++latestAsked;
  const overdue = setTimeout(outOfDate, PATIENCE_MILLISECONDS, "the dashboard has not answered.");
  try {
    const reply = await fetch(`${location.search}&facts`, { signal: AbortSignal.timeout(GIVE_UP_MILLISECONDS) });
    if (reply.status === 403) return outOfDate("the dashboard has a new address, which it has printed.");
    const found = await reply.json();
    if (reply.status >= 500) return outOfDate(found.problem);
    // What is under a pressed pointer must not move away.
    if (asked !== latestAsked || pressed) return;
    [facts, updated, stale.hidden] = [found, new Date(), true];
    redraw();
  } catch {
    outOfDate("the dashboard cannot be reached.");
  } finally {
    clearTimeout(overdue);
  }
}

async function follow() {
  onpointerdown = () => (pressed = true);
  onpointerup = onpointercancel = oncontextmenu = onblur = () => void (pressed = false);
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    if (!document.hidden) await refresh(); // Each look costs requests.
  }
}

onresize = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
redraw();
if (live) follow();
