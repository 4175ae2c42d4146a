// Calls to the server. A failure is thrown as an Error whose message can be shown as it is.

const GONE = "The server cannot be reached. Start it again, and then send your message again.";

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(asGone);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? response.statusText;
  throw Object.assign(new Error(`The server refused this: ${message}.`), { status: response.status });
}

function asGone(error) {
  throw error.name === "AbortError" ? error : new Error(GONE);
}

export async function describeModel(key) {
  return (await (await call("v1/models", key)).json()).data[0];
}

// Yields the one choice of each server-sent event.
export async function* streamChat(body, key, signal) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true, trace: true }), signal };
  const response = await call("v1/chat/completions", key, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(asGone);
    if (done) throw new Error(GONE);
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(`The answer failed: ${chunk.error.message}.`);
      yield chunk.choices[0];
    }
  }
}
