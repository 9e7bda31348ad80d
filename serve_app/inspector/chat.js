// The Chat view. A turn is {message}, and a reply's also has what is needed to inspect it.

let turns = recall("turns") ?? [];
let pictures = [];  // The data URLs that go with the next message.
let running = null;
let isFollowing = true;

const ENDINGS = { stopped: "stopped", lost: "broke off", length: "cut off at the token limit" };

function follow() {
  if (isFollowing) byId("turns").scrollTop = byId("turns").scrollHeight;
}

function rememberChat() {
  const slim = turns.map((turn) => ({ ...turn, prompt: undefined }));
  if (remember("turns", turns) || remember("turns", slim)) return;
  remember("turns", []);
  showProblem("This chat is too large for the browser to keep, so a reload will lose it.");
}

async function listModels() {
  const { data } = JSON.parse(await ask("v1/models"));
  const chosen = byId("model").value || recall("model");
  const option = ({ id, state }) => new Option(`${id} (${state})`, id, false, id === chosen);
  byId("model").replaceChildren(...data.filter(({ task }) => task === "generate").map(option));
}

async function attach(event) {
  const files = [...(event.clipboardData ?? event.dataTransfer).files];
  if (!files.length || byId("chat-view").hidden) return;
  event.preventDefault();
  for (const file of files) {
    if (!file.type.startsWith("image/")) throw new Problem(`${file.name} is not a picture.`);
    const reader = new FileReader();
    await new Promise((onload, reject) => {
      const onerror = () => reject(new Problem(`${file.name} cannot be read.`));
      Object.assign(reader, { onload, onerror }).readAsDataURL(file);
    });
    pictures.push(reader.result);
    showComposer();
  }
}

/** The last reply's calls that have no result yet. One that was cut off needs none. */
function unanswered() {
  const place = turns.findLastIndex(({ message }) => message.role !== "tool");
  const answered = turns.slice(place + 1).map(({ message }) => message.tool_call_id);
  const calls = turns[place]?.message.tool_calls ?? [];
  return (turns[place]?.ending in ENDINGS ? calls.slice(0, -1) : calls).filter(({ id }) => !answered.includes(id));
}

function showRoles() {
  const results = unanswered().map(({ id, function: called }) => new Option(`Result of ${called.name} ${called.arguments}`, id));
  byId("role").replaceChildren(...results, new Option("User's message", ""));
  byId("role").hidden = !results.length;
}

function showComposer() {
  byId("pictures").replaceChildren();
  pictures.forEach((url, place) => {
    const button = Object.assign(add(byId("pictures"), "button"), { type: "button", title: "Remove this picture" });
    addPicture(button, url);
    button.addEventListener("click", () => {
      pictures.splice(place, 1);
      showComposer();
    });
  });
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running;
}

const picturesIn = (message) => [message.content].flat().flatMap((part) => part?.image_url?.url ?? []);

function promptOf(turn) {
  const urls = turns.slice(0, turns.indexOf(turn)).flatMap(({ message }) => picturesIn(message));
  const { ids, images } = turn.prompt;
  // The server may have left a picture out, and then the others cannot be matched.
  const shown = images.map((image, place) => ({ ...image, url: urls.length === images.length && urls[place] }));
  return { model: turn.model, ids, images: shown };
}

async function inspectTurn(parent, turn) {
  const earlier = turns.slice(0, turns.indexOf(turn)).findLast(({ prompt }) => prompt);
  addStages(parent, turn.timings);
  if (turn.prompt) await addPrompt(parent, promptOf(turn), earlier && promptOf(earlier));
  else add(parent, "p", "", "The browser had no room to keep this prompt.");
  await addOutput(parent, turn.model, turn.outputIds, { ...turn.message, finish_reason: turn.ending });
}

function endReply(article, turn) {
  const head = article.firstElementChild;
  head.replaceChildren(element("span", "", turn.model ?? "assistant"), element("span", "code", turn.id));
  if (turn.ending in ENDINGS) add(head, "span", "badge warning", ENDINGS[turn.ending]);
  const details = add(article, "details");
  add(details, "summary", "", "Inspect");
  let shown = add(details, "div");
  const load = () => {
    shown.replaceWith((shown = element("div")));
    return details.open && inspectTurn(shown, turn);
  };
  details.addEventListener("toggle", reporting(load));
}

function addArticle(role) {
  const article = add(byId("turns"), "article", role);
  add(article, "div", "bar", role);
  return article;
}

function showTurn(turn) {
  const { message } = turn;
  const article = addArticle(message.role);
  for (const url of picturesIn(message)) addPicture(article, url);
  if (message.reasoning) add(article, "div", "reasoning", message.reasoning);
  const text = Array.isArray(message.content) ? message.content.at(-1).text : message.content;
  if (text) add(article, "div", message.role === "assistant" ? "content" : "", text);
  for (const { function: called } of message.tool_calls ?? []) add(article, "div", "call", `${called.name} ${called.arguments}`);
  if (message.role === "assistant") endReply(article, turn);
  return article;
}

function grow(message, views, article, delta, showsReasoning) {
  const reasoning = showsReasoning && (delta.reasoning ?? delta.reasoning_content);
  for (const [field, text] of [["reasoning", reasoning], ["content", delta.content]]) {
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

async function showReply(response, showsReasoning) {
  const turn = { message: { role: "assistant", content: "" }, prompt: { ids: [], images: [] }, outputIds: [], ending: "lost" };
  const [article, views] = [addArticle("assistant"), {}];
  turns.push(turn);
  try {
    for await (const chunk of chunks(response)) {
      const [choice] = chunk.choices;
      Object.assign(turn, { id: chunk.id, model: chunk.model, timings: chunk.timings });
      if (chunk.prompt_token_ids) turn.prompt = { ids: chunk.prompt_token_ids, images: chunk.prompt_images ?? [] };
      turn.ending = choice?.finish_reason ?? turn.ending;
      turn.outputIds.push(...(choice?.token_ids ?? []));
      grow(turn.message, views, article, choice?.delta ?? {}, showsReasoning);
      follow();
    }
  } catch (error) {
    if (error.name === "AbortError") turn.ending = "stopped";
    throw error;
  } finally {
    endReply(article, turn);
  }
}

function moreFields() {
  const fields = readObject(byId("fields").value.trim() || "{}", "The further fields");
  if (["messages", "input", "prompt"].some((name) => name in fields)) {
    editRequest(byId("fields").value);
    throw new Problem("The further fields hold a whole request, so it has been opened in the Request view.");
  }
  if ((fields.n ?? 1) !== 1 || fields.functions || (Array.isArray(fields.tools) && fields.tools.some((tool) => tool?.custom))) {
    throw new Problem("A chat shows one choice and function tools. Use the Request view for `n`, `functions` and custom tools.");
  }
  return fields;
}

function chatBody(fields) {
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const messages = [...system, ...turns.map(({ message }) => message)];
  // The server would hide the token ids along with the reasoning, so the page hides that itself.
  const fixed = { stream: true, include_reasoning: true, return_token_ids: true, return_timings: true };
  return JSON.stringify({ model: byId("model").value, ...fields, messages, ...fixed });
}

async function generate(fields, takeBack) {
  const own = (running = new AbortController());
  showComposer();
  let response;
  try {
    if (!byId("model").value) await listModels();
    response = await call("v1/chat/completions", chatBody(fields), own.signal);
    await showReply(response, fields.include_reasoning !== false);
  } finally {
    if (!response) takeBack();
    running = null;
  }
}

async function send() {
  const [text, attached, callId] = [byId("text").value, pictures, byId("role").value];
  if (running || !(text.trim() || attached.length || callId)) return;
  showProblem("");
  const fields = moreFields();
  const images = attached.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text }] : text;
  const turn = { message: callId ? { role: "tool", tool_call_id: callId, content } : { role: "user", content } };
  turns.push(turn);
  const article = showTurn(turn);
  [byId("text").value, pictures, isFollowing] = ["", [], true];
  follow();
  const takeBack = () => {  // It was refused, so it can be edited.
    turns = turns.filter((other) => other !== turn);
    article.remove();
    byId("text").value ||= text;
    pictures = [...attached, ...pictures];
  };
  try {
    if (!unanswered().length) await generate(fields, takeBack);
  } finally {
    showRoles();
    showComposer();
    follow();
    rememberChat();
  }
}

function startChat() {
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    reporting(send)();
  });
  // The second click of a double click would send an empty result.
  byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  byId("stop").addEventListener("click", () => running?.abort());
  byId("text").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    turns = [];
    byId("turns").replaceChildren();
    showProblem("");
    showRoles();
    rememberChat();
  });
  let lastTop = 0;
  byId("turns").addEventListener("scroll", ({ target }) => {
    const isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 30;
    isFollowing = isAtEnd || (isFollowing && target.scrollTop >= lastTop);
    lastTop = target.scrollTop;
  });
  byId("model").addEventListener("change", () => remember("model", byId("model").value));
  document.addEventListener("paste", reporting(attach));
  document.addEventListener("drop", reporting(attach));
  document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("pagehide", rememberChat);
  turns.forEach(showTurn);
  showRoles();
  showComposer();
  follow();
}
