// The HTTP client for the conversation routes.

const CSRF_RESPONSE_HEADER = "SSE-Chat-CSRF";
const OWNER_RESPONSE_HEADER = "SSE-Chat-Owner";
// Both timeouts end when the headers arrive, so they limit neither a stream nor the download of a long history.
const REQUEST_TIMEOUT_MS = 30_000;
// A request that starts a run may upload 8 MiB on a slow link, and a proxy may delay the headers of its stream.
const RUN_REQUEST_TIMEOUT_MS = 20 * 60_000;
const TIMEOUT_MESSAGE = "The server did not respond in time.";
const UNREACHABLE_MESSAGE = "The server cannot be reached.";
const SIGN_IN_MESSAGE = "Sign in to use the chat.";
const MESSAGES_BY_STATUS = {
  403: "The server refused the request (status 403). Try again, or reload the page.",
  413: "The message is too large for the server. Shorten it, or remove an attachment.",
};

/** A failed request. `message` can be displayed, and `status` is 0 if there was no HTTP response. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may succeed later. */
  get isTemporary() {
    return this.status === 0 || this.status >= 500;
  }
}

/** The routes at the URL `endpoint`. `getCsrfToken()` returns the application's own CSRF token, or null. */
export class ChatApi {
  /** The server's opaque digest of the signed-in user. It is null until the server has sent one. */
  ownerDigest = null;
  #firstOwnerDigest = Promise.withResolvers();
  #baseUrl;
  #getCsrfToken;
  #csrfHeaders = {}; // as the latest HTTP response specified them

  constructor(endpoint, getCsrfToken) {
    this.#baseUrl = `${endpoint.replace(/\/$/, "")}/`;
    this.#getCsrfToken = getCsrfToken;
  }

  /** Resolve to `ownerDigest` as soon as it is known. */
  waitForOwnerDigest() {
    return this.#firstOwnerDigest.promise;
  }

  listConversations(cursor) {
    return this.#requestJson("GET", cursor ? `?${new URLSearchParams({ cursor })}` : "");
  }

  listMessages(conversationId) {
    return this.#requestJson("GET", `${conversationId}/messages`);
  }

  /** Post `body`, and return the HTTP response, whose body is the UI message stream. */
  postMessage(body) {
    return this.#sendRequest("POST", "", { body: JSON.stringify(body), timeoutMs: RUN_REQUEST_TIMEOUT_MS });
  }

  continueResponse(conversationId) {
    return this.#sendRequest("POST", `${conversationId}/continue`, { timeoutMs: RUN_REQUEST_TIMEOUT_MS });
  }

  /** Return an HTTP response that replays and follows the running message, or null if none is running. */
  async resumeResponse(conversationId) {
    const httpResponse = await this.#sendRequest("GET", `${conversationId}/stream`);
    return httpResponse.status === 204 ? null : httpResponse;
  }

  stopResponse(conversationId) {
    return this.#requestJson("POST", `${conversationId}/stop`);
  }

  deleteConversation(conversationId) {
    return this.#sendRequest("DELETE", conversationId);
  }

  async #requestJson(method, path) {
    const httpResponse = await this.#sendRequest(method, path);
    try {
      return await httpResponse.json();
    } catch {
      throw new ApiError(`${httpResponse.url} did not respond with JSON. Check the element's endpoint.`, 0);
    }
  }

  /** Send a request, and return its successful HTTP response. Throw an ApiError otherwise. */
  async #sendRequest(method, path, { body, timeoutMs = REQUEST_TIMEOUT_MS } = {}) {
    const headers = method === "GET" ? {} : this.#buildUnsafeRequestHeaders();
    const controller = new AbortController();
    const timer = setTimeout(() => controller.abort(), timeoutMs);
    const options = { method, headers, body, cache: "no-store", redirect: "manual", signal: controller.signal };
    let httpResponse;
    try {
      httpResponse = await fetch(this.#baseUrl + path, options);
    } catch {
      throw new ApiError(controller.signal.aborted ? TIMEOUT_MESSAGE : UNREACHABLE_MESSAGE, 0);
    } finally {
      clearTimeout(timer);
    }
    // The routes never redirect, so a redirect leads to the application's login page.
    if (httpResponse.type === "opaqueredirect") throw new ApiError(SIGN_IN_MESSAGE, 401);
    const csrfHeader = httpResponse.headers.get(CSRF_RESPONSE_HEADER);
    if (csrfHeader) this.#csrfHeaders = Object.fromEntries([csrfHeader.split(": ")]);
    this.ownerDigest = httpResponse.headers.get(OWNER_RESPONSE_HEADER) ?? this.ownerDigest;
    if (this.ownerDigest) this.#firstOwnerDigest.resolve(this.ownerDigest);
    if (!httpResponse.ok) throw new ApiError(await readErrorMessage(httpResponse), httpResponse.status);
    return httpResponse;
  }

  #buildUnsafeRequestHeaders() {
    const token = this.#getCsrfToken();
    return { "Content-Type": "application/json", ...(token ? { "X-CSRFToken": token } : this.#csrfHeaders) };
  }
}

/** Return the routes' plain-text message in `httpResponse`, or a general one for any other error page. */
async function readErrorMessage(httpResponse) {
  const { headers, status } = httpResponse;
  const isPlainText = headers.get("Content-Type")?.startsWith("text/plain");
  const text = isPlainText ? await httpResponse.text().catch(() => "") : "";
  return text || (MESSAGES_BY_STATUS[status] ?? `The server responded with status ${status}.`);
}
