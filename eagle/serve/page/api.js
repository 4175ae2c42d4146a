// Calls to the server. A failure is thrown as an Error whose message a person can act on.

const UNREACHABLE = "The server cannot be reached. Start it again, and then send your message again.";
const WHERE_THE_KEY_IS = "It is the value of --api-key or EAGLE_API_KEY that the server was started with.";

// Returns a pasted key without the spaces, invisible characters, quotes or "Bearer" that came with it.
function cleanKey(key) {
  const visible = key.replace(/[\p{Cf}\p{Cc}]/gu, "").trim();
  const unquoted = visible.replace(/^["'“‘](.*)["'”’]$/, "$1");
  return unquoted.replace(/^bearer\s+/i, "");
}

// Fetches `path` with the API key, and returns the response only if it is a success.
async function call(path, key, options = {}) {
  // A header holds bytes, so each byte of the key's UTF-8 is sent as one character.
  const keyBytes = new TextEncoder().encode(cleanKey(key));
  const token = String.fromCharCode(...keyBytes);
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;

  const response = await fetch(path, { ...options, headers }).catch(throwAsUnreachable);
  if (!response.ok) throw await describeRefusal(response, { sentKey: token !== "" });
  return response;
}

// Returns an Error for a response that is not a success. Its `needsKey` and `isTooLong` tell the page
// what to ask of the user, and its `detail` is the server's own message.
async function describeRefusal(response, { sentKey }) {
  const body = await response.json().catch(() => null);
  const detail = body?.error?.message;
  const needsKey = response.status === 401;
  const isTooLong = response.status === 413 || body?.error?.code === "context_length_exceeded";

  let message = `The server refused this: ${detail ?? response.statusText}.`;
  if (needsKey) {
    const fault = sentKey ? "This API key is wrong. Enter it again below." : "This server needs an API key. Enter it below.";
    message = `${fault} ${WHERE_THE_KEY_IS}`;
  }
  return Object.assign(new Error(message), { needsKey, isTooLong, detail });
}

// Reports a network failure as a server that cannot be reached. An abort by the user stays as it is.
function throwAsUnreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

// Returns the server's entry in /v1/models, which describes its method and its defaults.
export async function describeModel(key, signal) {
  const response = await call("v1/models", key, { signal });
  const list = await response.json();
  return list.data[0];
}

// Reads from the server's metrics when it started, and how many answers have ended or are unfinished.
export async function readActivity(key, signal) {
  const response = await call("metrics", key, { signal });
  const metrics = await response.text();
  return {
    startedAt: sumOfMetric(metrics, "prompt_tokens_created"),
    ended: sumOfMetric(metrics, "request_success_total"),
    unfinished: sumOfMetric(metrics, "num_requests_running") + sumOfMetric(metrics, "num_requests_waiting"),
  };
}

// Adds up one metric over all its labels. In Prometheus's text, each line is `name{labels} value`.
function sumOfMetric(metrics, name) {
  let sum = 0;
  for (const line of metrics.split("\n")) {
    if (line.startsWith(`vllm:${name}{`)) sum += Number(line.split(" ").at(-1));
  }
  return sum;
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
  while (true) {
    const { value, done } = await reader.read().catch(throwAsUnreachable);
    if (done) throw new Error(UNREACHABLE);

    // A blank line ends each event. The text after the last blank line waits for the next read.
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
