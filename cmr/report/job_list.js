
// The dashboard's list of jobs.

function listed({ id, name, state: itsState, started, time, note }) {
  const link = element("a", { href: address(`/jobs/${encodeURIComponent(id)}`) }, name || id);
  return keyed(id, div("job", div("", link, div("muted", id)), state(itsState), div("", started), div("", time), div("muted", note)));
}

function filterBox() {
  const oninput = ({ target }) => {
    history.replaceState(null, "", address("/", { filter: target.value }));
    refresh();
  };
  const placeholder = "Filter by name, state, date or id";
  return element("input", { type: "search", value: option("filter"), placeholder, ariaLabel: placeholder, oninput });
}

function paging({ page, pages, extent }) {
  const link = (label, to) => keyed(label, element("a", { href: address("/", { filter: option("filter"), page: to }) }, label));
  return element("nav", {}, span("muted", extent), page > 1 && link("Newer", page - 1), page < pages && link("Older", page + 1));
}

function listSections(list) {
  const body = list.first_step
    ? [element("p", {}, "There are none yet. Run a script, and its jobs will appear here:"), element("pre", { className: "printed" }, list.first_step)]
    : [filterBox(), div("", list.jobs.map(listed)), list.jobs.length ? paging(list) : muted("No job matches that.")];
  return [element("h1", {}, list.workspace), section("jobs", "Jobs", body)];
}
