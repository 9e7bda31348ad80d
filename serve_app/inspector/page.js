"use strict";
// Text reaches the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const base = location.pathname.replace(/\/?$/, "/");
let messages = [];
let running = null;
let pictures = [];  // The data URLs that go with the next message.

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function addPicture(parent, url) {
  Object.assign(add(parent, "img"), { src: url, alt: "A picture" });
}

async function attach(event) {
  const files = [...(event.clipboardData ?? event.dataTransfer).files];
  if (!files.length) return;
  event.preventDefault();
  for (const file of files) {
    if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not a picture.`);
    const reader = new FileReader();
    await new Promise((resolve, reject) => {
      Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(file);
    });
    pictures.push(reader.result);
    showState();
  }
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
  byId("text").placeholder = waiting ? `The result of ${waiting.function.name}` : "Message. Paste or drop pictures.";
  byId("pictures").replaceChildren();
  pictures.forEach((url, place) => {
    const button = Object.assign(add(byId("pictures"), "button"), { type: "button", title: "Remove this picture" });
    addPicture(button, url);
    button.addEventListener("click", () => {
      pictures.splice(place, 1);
      showState();
    });
  });
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function addInspection(article, turn) {
  const details = article.appendChild(byId("inspection").content.firstElementChild.cloneNode(true));
  const part = (name) => details.querySelector(`.${name}`);
  const piecesOf = async (tokens) =>
    (await (await call("detokenize", { model: turn.model, tokens, return_pieces: true })).json()).pieces;
  const showTokens = async (target, tokens, images = []) => {
    const starts = [0, ...images.map((image) => image.offset + image.length)];
    const texts = await Promise.all(starts.map((start, place) => piecesOf(tokens.slice(start, images[place]?.offset))));
    target.replaceChildren();
    texts.forEach((pieces, place) => {
      for (const piece of pieces) add(target, piece.control ? "mark" : "span", "", piece.text);
      if (place === images.length) return;
      const box = add(target, "span", "image");
      // The server may have left a picture out, and then the others cannot be matched.
      if (turn.pictures.length === images.length) addPicture(box, turn.pictures[place]);
      box.append(`${images[place].length} tokens from position ${images[place].offset}`);
    });
  };
  for (const [stage, ms] of Object.entries(turn.timings)) add(part("stages"), "span", "", `${stage} ${ms.toFixed(1)} ms`);
  add(part("stages"), "span", "", `${turn.promptIds.length} + ${turn.outputIds.length} tokens`);
  part("parsed").textContent = JSON.stringify({ ...turn.message, finish_reason: turn.finish }, null, 2);
  const load = () =>
    Promise.all([showTokens(part("prompt"), turn.promptIds, turn.images), showTokens(part("raw"), turn.outputIds)]);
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
  turn.pictures = messages.flatMap((message) => message.content).flatMap((part) => part.image_url?.url ?? []);
  messages.push(turn.message);
  try {
    for await (const chunk of chunks(response)) {
      const follows = innerHeight + scrollY >= document.body.scrollHeight - 60;
      const [choice] = chunk.choices;
      turn.model = chunk.model;
      turn.promptIds = chunk.prompt_token_ids ?? turn.promptIds;
      turn.images = chunk.prompt_images ?? turn.images;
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
  const [text, attached, waiting] = [byId("text").value, pictures, unanswered()];
  if (running || !(text.trim() || attached.length || waiting)) return;
  const images = attached.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text }] : text;
  messages.push(waiting ? { role: "tool", tool_call_id: waiting.id, content } : { role: "user", content });
  const article = add(byId("turns"), "article", messages.at(-1).role);
  for (const url of attached) addPicture(article, url);
  add(article, "div", "", text);
  byId("text").value = "";
  pictures = [];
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
      byId("text").value ||= text;
      pictures = [...attached, ...pictures];
    }
    running = null;
    showState();
  }
}

byId("ask").addEventListener("submit", reporting(send));
document.addEventListener("paste", reporting(attach));
document.addEventListener("drop", reporting(attach));
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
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
