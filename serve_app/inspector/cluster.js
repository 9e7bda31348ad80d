// The Cluster view, which is read again every few seconds while it is shown.

const REFRESH_MS = 3000;

let clusterTimer;
let shownStatus = "";

const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

function gauge(share) {
  const cell = element("span");
  cell.append(Object.assign(element("meter"), { value: share }), percent(share, 1));
  return cell;
}

function addTable(parent, title, rows, empty, columns) {
  const section = add(parent, "section");
  section.ariaLabel = add(section, "h2", "", title).textContent;
  if (!rows.length) return add(section, "p", "", empty);
  const table = add(section, "table");
  add(table, "tr").append(...Object.keys(columns).map((name) => element("th", "", name)));
  for (const row of rows) {
    const line = add(table, "tr");
    for (const cell of Object.values(columns)) add(line, "td").append(cell(row));
  }
}

function recordingLink(id) {
  const link = Object.assign(element("a", "code", id), { href: "#request" });
  link.addEventListener("click", () => {
    byId("recorded").value = id;
    reporting(loadRecording)();
  });
  return link;
}

function showCluster({ models, deployments, caches, failures }) {
  const view = document.createDocumentFragment();
  const kinds = { ready: "good", starting: "warning", failed: "bad" };
  addTable(view, "Models", models, "This key may use no model.", {
    Model: (model) => model.id,
    State: (model) => element("span", `badge ${kinds[model.state] ?? ""}`, model.state),
    Engine: (model) => `${model.engine}, ${model.family}`,
    Running: (model) => model.running,
    Waiting: (model) => model.waiting + model.queued,
    "Resident conversations": (model) => model.resident,
    "Held conversations": (model) => element("span", model.held ? "warning" : "", model.held),
    "KV cache in use": (model) => (model.kv_use.length ? gauge(Math.max(...model.kv_use)) : "–"),
    "KV cache wanted": (model) => percent(model.working_set_tokens, model.kv_capacity_tokens),
    "Prompt tokens cached": (model) => percent(model.cached_tokens, model.prompt_tokens),
  });
  addTable(view, "Recent failures", failures, "Nothing has failed in the last day.", {
    Time: ({ at }) => new Date(at * 1000).toLocaleTimeString(),
    Key: ({ key }) => key,
    Model: ({ model }) => model,
    Status: ({ status }) => status,
    Problem: ({ problem, cause }) => (cause ? `${problem} (${cause})` : problem),
    Id: ({ id }) => recordingLink(id),
  });
  const beside = add(view, "div", "beside");
  addTable(beside, "Replicas", deployments, "Serve's controller has not answered yet.", {
    Deployment: ({ name }) => name,
    Running: ({ running, wanted }) => element("span", running < wanted ? "warning" : "", `${running} of ${wanted}`),
  });
  addTable(beside, "Baton's own caches", caches.filter(({ hits, misses }) => hits + misses), "None has been used yet.", {
    Cache: ({ name }) => name,
    Size: ({ bytes }) => `${(bytes / 2 ** 20).toFixed(1)} MiB`,
    Hits: ({ hits, misses }) => percent(hits, hits + misses),
  });
  byId("cluster-view").replaceChildren(view);
}

async function watchCluster() {
  if (!byId("cluster-view").hidden && !document.hidden) {
    await reporting(async () => {
      const status = await ask("status");
      if (!byId("cluster-view").hidden) showProblem("");
      if (status !== shownStatus) showCluster(JSON.parse((shownStatus = status)));
    })();
  }
  clearTimeout(clusterTimer);
  clusterTimer = setTimeout(watchCluster, REFRESH_MS);
}
