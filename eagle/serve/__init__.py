"""`eagle serve`: an HTTP server with OpenAI's API, Prometheus metrics and a live web page.

HTTP is served by one thread, and all decoding is done by another. A request takes this path:

1. `guard` checks the request's origin and API key, and `app` routes it.
2. `bodies` parses it, and `service` turns it into a `Job` with one engine request for each answer.
3. `worker` queues the job for the decoding thread. There, `relay` submits it to the engine, and
   sends back a `Delta` with each answer's new text after every step.
4. `replies` shapes those deltas as OpenAI's reply, either whole or as a stream of events.
5. When the job ends, `metrics` counts it, `request_log` appends it to the answer file, and
   `exchanges` remembers it. The conversation's next turn can then reuse the job's cached tokens.
"""
