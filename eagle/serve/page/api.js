// Calls to the server. A failure is thrown as an Error whose message a person can act on.

const GONE = "The server cannot be reached. Start it again, and then send your message again.";
const WHERE_THE_KEY_IS = "It is the value of --api-key or EAGLE_API_KEY that the server was started with.";

// A pasted key may bring spaces, invisible characters, quotes or the word Bearer with it.
function cleaned(key) {
  const bare = key.replace(/[\p{Cf}\p{Cc}]/gu, "").trim().replace(/^["'“‘](.*)["'”’]$/, "$1");
  return bare.replace(/^bearer\s+/i, "");
}

async function call(path, key, options = {}) {
  // A header holds bytes, so each byte of the key's UTF-8 is sent as one character.
  const token = String.fromCharCode(...new TextEncoder().encode(cleaned(key)));
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers }).catch(asGone);
  if (response.ok) return response;
  const { error } = (await response.json().catch(() => null)) ?? {};
  let message = `The server refused this: ${error?.message ?? response.statusText}.`;
  if (response.status === 401) {
    const fault = token ? "This API key is wrong. Enter it again below." : "This server needs an API key. Enter it below.";
    message = `${fault} ${WHERE_THE_KEY_IS}`;
  }
  const isTooLong = response.status === 413 || error?.code === "context_length_exceeded";
  throw Object.assign(new Error(message), { needsKey: response.status === 401, isTooLong, detail: error?.message });
}

function asGone(error) {
  throw error.name === "AbortError" ? error : new Error(GONE);
}

export async function describeModel(key, signal) {
  return (await (await call("v1/models", key, { signal })).json()).data[0];
}

// Reads from the server's metrics when it started, and how many answers have ended or are unfinished.
export async function readActivity(key, signal) {
  const lines = (await (await call("metrics", key, { signal })).text()).split("\n");
  const total = (name) => lines
    .filter((line) => line.startsWith(`vllm:${name}{`))
    .reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
  return {
    startedAt: total("prompt_tokens_created"),
    ended: total("request_success_total"),
    unfinished: total("num_requests_running") + total("num_requests_waiting"),
  };
}

// Says whether the server would take this message as the start of a new conversation.
export async function fitsAlone(content, key, signal) {
  const body = JSON.stringify({ messages: [{ role: "user", content }] });
  try {
    await call("count_tokens", key, { method: "POST", body, signal });
    return true;
  } catch (error) {
    if (error.isTooLong) return false;
    throw error;
  }
}

// Yields each server-sent event. The last one has the usage, and the others have one choice each.
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true }, trace: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedEvent = "";
  for (;;) {
    const { value, done } = await reader.read().catch(asGone);
    if (done) throw new Error(GONE);
    const events = (unfinishedEvent + value).split("\n\n");
    unfinishedEvent = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(`The answer failed: ${chunk.error.message}.`);
      yield chunk;
    }
  }
}
