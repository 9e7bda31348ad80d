// Switches between the views, and restores what a reload would lose.

const KEPT_FIELDS = ["key", "system", "fields", "text", "body", "api"];

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    byId(`${link.hash.slice(1)}-view`).hidden = link !== current;
    link.ariaCurrent = link === current ? "page" : null;
  }
  watchCluster();
}

async function useKey() {
  await listModels();
  if (/API key/.test(byId("problem").textContent)) showProblem("");
  watchCluster();
}

for (const name of KEPT_FIELDS) byId(name).value = recall(name) ?? byId(name).value;
addEventListener("pagehide", () => KEPT_FIELDS.forEach((name) => remember(name, byId(name).value)));
addEventListener("hashchange", showView);
document.querySelector("nav").addEventListener("click", () => showProblem(""));
byId("problem").lastElementChild.addEventListener("click", () => showProblem(""));
byId("key").addEventListener("change", reporting(useKey));
showView();
startChat();
startRequest();
reporting(listModels)();
