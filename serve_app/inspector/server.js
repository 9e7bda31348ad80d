// Calls to the server.

const base = location.pathname.replace(/\/?$/, "/");

function lost(error, text) {
  return error.name === "AbortError" ? error : new Problem(text);
}

/** `body` is JSON text. */
async function call(path, body, signal) {
  const key = byId("key").value.trim();
  if (!/^[!-~]*$/.test(key)) throw new Problem("An API key has only ASCII letters, digits and signs, and no spaces.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(base + path, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
    throw lost(error, "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && !key) throw new Problem("An API key is required. Enter it at the top of the page.");
  const refusal = await response.json().catch(() => null);
  throw new Problem(refusal?.error?.message ?? `The server answered with HTTP ${response.status}.`);
}

async function ask(path, body, signal) {
  return (await call(path, body, signal)).text().catch((error) => {
    throw lost(error, "The connection to the server was lost.");
  });
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = "The connection to the server was lost in the middle of the reply.";
  const next = () => reader.read().catch((error) => Promise.reject(lost(error, broken)));
  for (let rest = "", read; !(read = await next()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Problem(chunk.error.message);
      yield chunk;
    }
  }
  throw new Problem(broken);
}
