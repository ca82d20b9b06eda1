// The browser's side of one run: it follows the response until it ends, reconnects, and stops it.
import { ApiError } from "./api.js";
import { runWithConnectionSlot } from "./connection-slots.js";
import { applyChunk, isTerminalChunk, readChunks } from "./message-stream.js";
import { createResponse, isRunning, markInterrupted } from "./messages.js";

const RECONNECT_DELAY_MS = 500;
const MAX_RECONNECT_DELAY_MS = 5000;
const STOP_REPEAT_DELAY_MS = 1000;
const RETRY_CHUNK_TYPE = "data-sse-chat-retry";
const MILLISECONDS_PER_SECOND = 1000;

/** Resolve after `durationMs`, or as soon as the optional `signal` is aborted. */
export function waitForDelay(durationMs, signal) {
  const { promise, resolve } = Promise.withResolvers();
  const timer = setTimeout(resolve, durationMs);
  signal?.addEventListener("abort", resolve);
  return promise.finally(() => {
    clearTimeout(timer);
    signal?.removeEventListener("abort", resolve);
  });
}

/** Reads the stream of the last message of `conversation`, and reports changes to that conversation's `handlers`. */
export class Run {
  isStopping = false;
  isReconnecting = false;
  /** The ApiError of the latest stop request, or null. */
  stopError = null;
  /** `{ errorType, delaySeconds }` from when the server announces another attempt until output arrives. */
  retry = null;
  /** The `performance.now()` time of the latest chunk, plus any retry delay. A stall is measured from this time. */
  lastActivityTimeMs = performance.now();
  /** The message that the latest stream has built, or null. */
  streamedMessage = null;
  #api;
  #conversation;
  #handlers;
  #interruption = new AbortController(); // ends the present read or delay
  #completion = new AbortController();
  #stopRequests = Promise.resolve();

  constructor(api, conversation, handlers) {
    this.#api = api;
    this.#conversation = conversation;
    this.#handlers = handlers;
  }

  /** Whether to disconnect. A run stays connected while `isStopping`, because it repeats the stop request. */
  get isClosed() {
    return this.#conversation.isClosed && !this.isStopping;
  }

  /**
   * Update the last message while it is running. `httpResponse` has its new chunks, or is null to resume it.
   *
   * If its state cannot be determined, mark it as interrupted and throw an ApiError.
   */
  async followResponse(httpResponse) {
    if (httpResponse && (await this.#readStream(httpResponse, this.#lastMessage))) return;
    let delayMs = httpResponse && !this.isStopping ? RECONNECT_DELAY_MS : 0;
    while (isRunning(this.#lastMessage)) {
      await waitForDelay(delayMs, this.#interruption.signal);
      if (this.isClosed) return;
      try {
        if (await this.#resumeStream()) return;
        delayMs = RECONNECT_DELAY_MS;
      } catch (error) {
        if (!(error instanceof ApiError && error.isTemporary) || this.isStopping) {
          markInterrupted(this.#lastMessage);
          throw error;
        }
        this.#setReconnecting(true);
        delayMs = Math.min(MAX_RECONNECT_DELAY_MS, 2 * delayMs || RECONNECT_DELAY_MS);
      }
    }
  }

  /** Ask the server to stop the response. */
  stopResponse() {
    if (this.isStopping) return;
    this.isStopping = true;
    this.stopError = null;
    this.#interruptRead(); // frees a connection for the request
    this.#stopRequests = this.#sendStopRequests();
    this.#handlers.onChange();
  }

  /** Disconnect if `isClosed`, and let the response continue on the server. */
  closeStream() {
    if (this.isClosed) this.#interruptRead();
  }

  /** End the run. Resolve when no stop request is in flight, because a late one would stop the next response. */
  finishRun() {
    this.#completion.abort();
    return this.#stopRequests;
  }

  get #lastMessage() {
    return this.#conversation.messages.at(-1);
  }

  #interruptRead() {
    this.#interruption.abort();
    this.#interruption = new AbortController();
  }

  #setReconnecting(isReconnecting) {
    this.isReconnecting = isReconnecting;
    this.#handlers.onChange();
  }

  /** Send the stop request until the run ends, because it may arrive before the request that starts the response. */
  async #sendStopRequests() {
    const { signal } = this.#completion;
    while (!signal.aborted) {
      try {
        await this.#api.stopResponse(this.#conversation.id);
        this.stopError = null;
      } catch (error) {
        this.stopError = error;
        this.isStopping = error.isTemporary;
      }
      if (signal.aborted) return;
      this.#handlers.onChange();
      if (!this.isStopping) {
        this.#handlers.onRejection();
        this.closeStream();
        return;
      }
      await waitForDelay(STOP_REPEAT_DELAY_MS, signal);
    }
  }

  /** Replay and follow the running message, or reload the messages if there is none. Return whether it has ended. */
  async #resumeStream() {
    const httpResponse = await this.#api.resumeResponse(this.#conversation.id);
    this.#setReconnecting(false);
    if (httpResponse && this.#lastMessage.id !== null) {
      return this.#readStream(httpResponse, createResponse(this.#lastMessage.id));
    }
    await httpResponse?.body.cancel();
    await this.#conversation.reloadMessages();
    return false;
  }

  /** Apply the chunks of `httpResponse` to `message`, and return whether they included the end of the run. */
  async #readStream(httpResponse, message) {
    if (this.isClosed) {
      await httpResponse.body.cancel();
      return false;
    }
    const interruptionSignal = this.#interruption.signal;
    return runWithConnectionSlot(async (slotSignal) => {
      for await (const chunk of readChunks(httpResponse, AbortSignal.any([slotSignal, interruptionSignal]))) {
        if (chunk.type === "start") {
          message.id ??= chunk.messageId;
          if (message.id !== chunk.messageId) {
            await this.#conversation.reloadMessages(); // another tab has started a later response
            return false;
          }
        }
        this.#applyChunk(message, chunk);
        if (isTerminalChunk(chunk)) return true;
      }
      return false;
    });
  }

  #applyChunk(message, chunk) {
    applyChunk(message, chunk);
    this.retry = chunk.type === RETRY_CHUNK_TYPE ? chunk.data : null;
    this.lastActivityTimeMs = performance.now() + (this.retry?.delaySeconds ?? 0) * MILLISECONDS_PER_SECOND;
    this.streamedMessage = message;
    this.#conversation.updateLastMessage(message);
  }
}
