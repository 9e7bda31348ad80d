// The Request view: a whole body or a recording, which can be edited and run again.

const MAX_RESULTS = 10;
const ANTHROPIC_BLOCKS = ["tool_use", "tool_result", "image", "document"];

let lastPrompt = null;
let inspecting = null;
let isApiChosen = false;

function likelyApi(body) {
  if (!Array.isArray(body.messages)) return "prompt" in body && !("input" in body) ? "completions" : "responses";
  const parts = [body.tools, ...body.messages.map((message) => message?.content)].flat().filter(isObject);
  const isAnthropic = (part) => ANTHROPIC_BLOCKS.includes(part.type) || "input_schema" in part || "signature" in part;
  return ["system", "stop_sequences", "output_config"].some((name) => name in body) || parts.some(isAnthropic) ? "messages" : "chat";
}

function detectApi() {
  isApiChosen &&= Boolean(byId("body").value);
  try {
    if (!isApiChosen) byId("api").value = likelyApi(JSON.parse(byId("body").value.trim()));
  } catch {
    // It is still being typed.
  }
}

function editRequest(text) {
  [byId("body").value, isApiChosen] = [text, false];
  detectApi();
  location.hash = "request";
}

function addSummary(article, title, { api, log, error, rounds }) {
  const head = add(article, "div", "bar");
  add(head, "strong", "", title);
  for (const text of [api, log.model, log.key].filter(Boolean)) add(head, "span", "", text);
  add(head, "span", "code", log.reply_id ?? log.id);
  if (log.output_tokens) add(head, "span", "", `${counted(log.cached_tokens ?? 0, "token")} cached`);
  for (const { name, outcome, keyword } of rounds.flatMap(({ choices }) => choices).flatMap(({ calls }) => calls)) {
    const kind = { valid: "good", unchecked: "", cut_off: "warning" }[outcome] ?? "bad";
    add(head, "span", `badge ${kind}`, `${name}: ${outcome}${keyword ? ` at ${keyword}` : ""}`);
  }
  if (log.parse_failures) add(head, "span", "badge bad", counted(log.parse_failures, "parse failure"));
  if (error) add(article, "div", "bad", `${error} ${log.cause ?? ""}`);
}

async function showRecording(title, recording) {
  const article = element("article");
  byId("results").prepend(article);
  byId("results").children[MAX_RESULTS]?.remove();
  byId("results").scrollTop = 0;
  addSummary(article, title, recording);
  if (recording.log.output_tokens) addStages(article, recording.log.stage_ms);
  for (const { settings, prompt_ids: prompts, choices } of recording.rounds) {
    const images = settings.images ?? [];
    for (const [place, ids] of prompts.entries()) {
      const earlier = lastPrompt;
      lastPrompt = { model: settings.model, ids, images };
      await addPrompt(article, lastPrompt, earlier);
      for (const { prompt, output_ids: output, index, ...parsed } of choices) {
        if (prompt === place && output.length) await addOutput(article, settings.model, output, parsed);
      }
    }
  }
}

async function exclusively(work) {
  if (inspecting) return;
  const showBusy = () => {
    byId("render").disabled = byId("run").disabled = Boolean(inspecting);
    byId("abort").disabled = !inspecting;
  };
  showProblem("");
  inspecting = new AbortController();
  showBusy();
  try {
    await work(inspecting.signal);
  } finally {
    inspecting = null;
    showBusy();
  }
}

const inspectBody = (generates) => exclusively(async (signal) => {
  readObject(byId("body").value, "The request body");
  const path = `inspect/${byId("api").value}?generate=${generates}`;
  await showRecording(generates ? "Run" : "Prompt only", JSON.parse(await ask(path, byId("body").value.trim(), signal)));
});

const loadRecording = () => exclusively(async (signal) => {
  const recording = readJson(await ask(`v1/recordings/${encodeURIComponent(byId("recorded").value.trim())}`, undefined, signal));
  if (recording.request) {
    byId("body").value = JSON.stringify(recording.request, null, 2);
    [byId("api").value, isApiChosen] = [recording.api, true];
  }
  await showRecording("Recorded", recording);
});

function startRequest() {
  byId("body").addEventListener("input", (event) => {
    isApiChosen &&= event.inputType !== "insertFromPaste" || !/^\s*\{/.test(event.data ?? "");
    detectApi();
  });
  byId("api").addEventListener("change", () => (isApiChosen = true));
  byId("render").addEventListener("click", reporting(() => inspectBody(false)));
  byId("run").addEventListener("click", reporting(() => inspectBody(true)));
  byId("abort").addEventListener("click", () => inspecting?.abort());
  byId("load").addEventListener("submit", (event) => {
    event.preventDefault();
    reporting(loadRecording)();
  });
}
