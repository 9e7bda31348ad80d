// Shows a prompt, where it leaves the one before it, and the raw output beside its parse.
// A prompt is {model, ids, images}, and an image is {offset, length, key, url}.

const MARKED_TOKENS = 12;
const EARLIER_TOKENS = 60;

async function addTokens(target, model, tokens) {
  if (!tokens.length) return;
  const { pieces } = JSON.parse(await ask("detokenize", JSON.stringify({ model, tokens, return_pieces: true })));
  for (const piece of pieces) add(target, piece.control ? "mark" : "span", "", piece.text);
}

async function addRange(target, prompt, start, end) {
  for (const image of prompt.images.filter(({ offset, length }) => offset + length > start && offset < end)) {
    await addTokens(target, prompt.model, prompt.ids.slice(start, image.offset));
    if (image.offset >= start) {
      const box = add(target, "span", "image");
      if (image.url) addPicture(box, image.url);
      box.append(`${image.length} tokens from position ${image.offset}`);
    }
    start = image.offset + image.length;
  }
  await addTokens(target, prompt.model, prompt.ids.slice(start, end));
}

/** How many tokens two prompts begin with alike. Different images have the same placeholders. */
function sharedLength(prompt, earlier) {
  let length = 0;
  while (length < prompt.ids.length && prompt.ids[length] === earlier.ids[length]) length++;
  const other = prompt.images.find((image, place) => image.key !== earlier.images[place]?.key);
  return Math.min(length, other?.offset ?? length);
}

function comparison(prompt, earlier, shared) {
  if (prompt.model !== earlier.model) return "The previous prompt was for another model, so they share no cache.";
  if (shared === prompt.ids.length) {
    return shared === earlier.ids.length ? "It equals the previous prompt." : "The previous prompt begins with all of it.";
  }
  const rest = counted(prompt.ids.length - shared, "token");
  if (shared === earlier.ids.length) return `It extends the previous prompt by ${rest}.`;
  return `It first differs from the previous prompt after ${counted(shared, "token")}, so the last ${rest} cannot come from that one's cache.`;
}

async function addPrompt(parent, prompt, earlier) {
  const { length } = prompt.ids;
  const shared = earlier?.model === prompt.model ? sharedLength(prompt, earlier) : length;
  const differs = shared < length && shared < earlier.ids.length;
  add(parent, "h3", "", `Prompt, ${counted(length, "token")}`);
  if (earlier) add(parent, "p", `comparison ${differs ? "warning" : ""}`, comparison(prompt, earlier, shared));
  const text = add(parent, "pre", "prompt");
  await addRange(text, prompt, 0, differs ? shared : length);
  if (!differs) return;
  const marked = add(text, "span", "differs");
  await addRange(marked, prompt, shared, shared + MARKED_TOKENS);
  await addRange(text, prompt, shared + MARKED_TOKENS, length);
  text.scrollTop = marked.offsetTop - text.clientHeight / 2;
  add(parent, "h3", "", "There, the previous prompt went on with");
  await addRange(add(parent, "pre", "earlier"), earlier, shared, shared + EARLIER_TOKENS);
}

async function addOutput(parent, model, ids, parsed) {
  const beside = add(parent, "div", "beside");
  const [left, right] = [add(beside, "div"), add(beside, "div")];
  add(left, "h3", "", `Raw output, ${counted(ids.length, "token")}`);
  add(right, "h3", "", "Parsed");
  add(right, "pre", "parsed", JSON.stringify(parsed, null, 2));
  await addTokens(add(left, "pre", "raw"), model, ids);
}

function addStages(parent, timings = {}) {
  const stages = add(parent, "div", "stages bar");
  for (const [stage, ms] of Object.entries(timings)) add(stages, "span", "badge", `${stage} ${ms.toFixed(1)} ms`);
}
