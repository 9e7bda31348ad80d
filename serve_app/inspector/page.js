"use strict";
// Text reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const base = location.pathname.replace(/\/?$/, "/");
let messages = [];
let running = null;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function call(path, body, signal) {
  const key = byId("key").value.trim();
  const response = await fetch(base + path, {
    method: body ? "POST" : "GET",
    headers: key ? { authorization: `Bearer ${key}` } : {},
    body: JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with HTTP ${response.status}.`);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The stream broke off.");
}

const reporting = (action) => async (event) => {
  byId("error").textContent = "";
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") byId("error").textContent = error.message;
  }
};

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  byId("model").replaceChildren(...data.map((model) => new Option(`${model.id} (${model.state})`, model.id)));
}

function unanswered() {
  const place = messages.findLastIndex((message) => message.role === "assistant");
  return messages[place]?.tool_calls?.[messages.length - place - 1];
}

function showState() {
  const waiting = unanswered();
  byId("text").placeholder = waiting ? `The result of ${waiting.function.name}` : "Message";
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function addInspection(article, turn) {
  const details = article.appendChild(byId("inspection").content.firstElementChild.cloneNode(true));
  const part = (name) => details.querySelector(`.${name}`);
  const showTokens = async (target, tokens) => {
    const { pieces } = await (await call("detokenize", { model: turn.model, tokens, return_pieces: true })).json();
    target.replaceChildren();
    for (const piece of pieces) add(target, piece.control ? "mark" : "span", "", piece.text);
  };
  for (const [stage, ms] of Object.entries(turn.timings)) add(part("stages"), "span", "", `${stage} ${ms.toFixed(1)} ms`);
  add(part("stages"), "span", "", `${turn.promptIds.length} + ${turn.outputIds.length} tokens`);
  part("parsed").textContent = JSON.stringify({ ...turn.message, finish_reason: turn.finish }, null, 2);
  const load = () => Promise.all([showTokens(part("prompt"), turn.promptIds), showTokens(part("raw"), turn.outputIds)]);
  details.addEventListener("toggle", reporting(() => details.open && load()));
}

function grow(turn, views, article, delta) {
  const { message } = turn;
  for (const [field, text] of [["reasoning", delta.reasoning ?? delta.reasoning_content], ["content", delta.content]]) {
    if (!text) continue;
    message[field] = (message[field] ?? "") + text;
    (views[field] ??= add(article, "div", field)).append(text);
  }
  for (const { index, id, function: piece } of delta.tool_calls ?? []) {
    const calls = (message.tool_calls ??= []);
    calls[index] ??= { id, type: "function", function: { name: piece.name, arguments: "" } };
    calls[index].function.arguments += piece.arguments;
    (views[index] ??= add(article, "div", "call", `${piece.name} `)).append(piece.arguments);
  }
}

function request() {
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  let fields;
  try {
    fields = JSON.parse(byId("fields").value.trim() || "{}");
  } catch (error) {
    throw new Error(`The extra fields are not JSON: ${error.message}`);
  }
  const fixed = { n: 1, stream: true, return_token_ids: true, return_timings: true };
  return { model: byId("model").value, ...fields, messages: [...system, ...messages], ...fixed };
}

async function showReply(response) {
  const article = add(byId("turns"), "article", "assistant");
  const turn = { message: { role: "assistant" }, promptIds: [], outputIds: [], timings: {} };
  const views = {};
  messages.push(turn.message);
  try {
    for await (const chunk of chunks(response)) {
      const follows = innerHeight + scrollY >= document.body.scrollHeight - 60;
      const [choice] = chunk.choices;
      turn.model = chunk.model;
      turn.promptIds = chunk.prompt_token_ids ?? turn.promptIds;
      turn.timings = chunk.timings ?? turn.timings;
      turn.finish = choice?.finish_reason ?? turn.finish;
      turn.outputIds.push(...(choice?.token_ids ?? []));
      grow(turn, views, article, choice?.delta ?? {});
      if (follows) scrollTo(0, document.body.scrollHeight);
    }
  } finally {
    turn.message.content ??= "";
    addInspection(article, turn);
  }
}

async function send(event) {
  event.preventDefault();
  const [content, waiting] = [byId("text").value, unanswered()];
  if (running || !(content.trim() || waiting)) return;
  messages.push(waiting ? { role: "tool", tool_call_id: waiting.id, content } : { role: "user", content });
  const article = add(byId("turns"), "article", messages.at(-1).role);
  add(article, "div", "", content);
  byId("text").value = "";
  if (unanswered()) return showState();
  running = new AbortController();
  showState();
  let response;
  try {
    response = await call("v1/chat/completions", request(), running.signal);
    await showReply(response);
  } finally {
    if (!response) {  // It was refused, so the text goes back to be edited.
      messages.pop();
      article.remove();
      byId("text").value ||= content;
    }
    running = null;
    showState();
  }
}

byId("ask").addEventListener("submit", reporting(send));
byId("key").addEventListener("change", reporting(listModels));
byId("stop").addEventListener("click", () => running?.abort());
byId("text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
  showState();
});
showState();
reporting(listModels)();
