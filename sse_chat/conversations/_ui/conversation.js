// One conversation: its messages, and the user's actions on them. The server's history is authoritative.
import { ApiError } from "./api.js";
import {
  createQuestion,
  createResponse,
  hasOutput,
  hasToolCalls,
  isRunning,
  listFiles,
  markInterrupted,
  measureProgress,
} from "./messages.js";
import { CONFLICT_NOTICE, describeDiscardedResponse } from "./notices.js";
import { Run, waitForDelay } from "./run.js";

const CONFLICT_STATUS = 409;
// Navigation also fails a pending request. The delay lets the page unload before a failure is displayed.
const NETWORK_ERROR_DELAY_MS = 300;

/**
 * A change of the conversation that starts a run.
 *
 * @typedef {object} Change
 * @property {() => object[]} buildMessages Returns the messages after the change. The last is the running response.
 * @property {(lastMessageId: string) => Promise<Response>} sendRequest
 * @property {() => boolean} [isApplied] Whether the reloaded messages contain the change although its request failed.
 * @property {() => boolean} [canRepeat] Whether the change is still valid for the messages reloaded after a conflict.
 * @property {() => void} [onRejected] Called when the request has failed, before the messages are reloaded.
 * @property {(isAccepted: boolean) => void} [onSettled]
 */

/**
 * @typedef {object} ConversationHandlers
 * @property {() => void} onChange Called when a public field of the conversation or its run, or a message, has changed.
 * @property {() => void} onRejection Called when a user's action has failed, so the conversation must be displayed.
 */

/** The conversation `id`, with the ConversationHandlers `handlers`. It ignores an action unless it `isIdle`. */
export class Conversation {
  /** The current branch, including the changes that the server has not confirmed yet. */
  messages = [];
  /** Earlier messages that the server no longer has, for example because its store was in memory. */
  detachedMessages = [];
  /** The error text of the last failed action, or an empty string. */
  notice = "";
  /** @type {?Run} The action that is in progress. */
  run = null;
  isClosed = false;
  #api;
  #handlers;

  constructor(api, id, handlers) {
    this.id = id;
    this.#api = api;
    this.#handlers = handlers;
  }

  /** Whether no action is in progress. Loading the messages and waiting for a stop request count as actions. */
  get isIdle() {
    return this.run === null;
  }

  /** Whether a response is running or is about to start, so that only Stop is possible. */
  get isBusy() {
    return this.run !== null && isRunning(this.messages.at(-1));
  }

  /** Load the messages, and follow a running response. */
  loadMessages() {
    this.#runAction(async (run) => {
      await this.reloadMessages();
      await run.followResponse(null);
    });
  }

  /** Send `question`. Resolve to whether the server has stored it, as soon as that is known. */
  sendQuestion(question) {
    return this.#submitChange({
      buildMessages: () => [...this.messages, question, createResponse()],
      sendRequest: (lastMessageId) => this.#api.postMessage({ id: this.id, message: question, lastMessageId }),
      isApplied: () => this.messages.some((message) => message.id === question.id),
      canRepeat: () => !isRunning(this.messages.at(-1)),
    });
  }

  /** Replace the text of `question` with `text`, and discard the later messages. Resolve as `sendQuestion` does. */
  editQuestion(question, text) {
    const message = createQuestion(text, listFiles(question), question.id);
    return this.#submitChange({
      buildMessages: () => [...this.#listMessagesBefore(question), message, createResponse()],
      sendRequest: (lastMessageId) =>
        this.#api.postMessage({ id: this.id, message, messageId: message.id, lastMessageId }),
    });
  }

  /** Ask the last question again. If that produces no output, the present response is restored. */
  regenerateResponse() {
    const [question, previousResponse] = this.messages.slice(-2);
    const fields = { id: this.id, message: question, trigger: "regenerate-message", restoreOnFailure: true };
    const change = {
      buildMessages: () => [...this.messages.slice(0, -2), question, createResponse()],
      sendRequest: (lastMessageId) => this.#api.postMessage({ ...fields, lastMessageId }),
      canRepeat: () => this.messages.length === 0,
    };
    this.#runAction(async (run) => {
      if (previousResponse.metadata.mayBeOutdated && (await this.#hasStoredToolCalls())) {
        // A tool has run since the connection was lost, and a retry might repeat it.
        await this.reloadMessages();
        await run.followResponse(null);
        return;
      }
      await this.#applyChange(run, change);
      const response = run.streamedMessage;
      if (run.isClosed || !response || hasOutput(response) || !hasOutput(previousResponse)) return;
      // The previous response must stay visible even if the server has just become unreachable.
      await this.reloadMessages().catch(() => this.messages.splice(-1, 1, previousResponse));
      if (this.messages.at(-1)?.id === previousResponse.id) this.notice = describeDiscardedResponse(response);
    });
  }

  continueResponse() {
    this.#extendResponse(() => this.#api.continueResponse(this.id));
  }

  /** Record the decision for the tool part `part`. When no call is undecided, send all decisions. */
  recordDecision(part, isApproved) {
    if (!this.isIdle) return;
    const response = this.messages.at(-1);
    part.state = "approval-responded";
    part.approval = { id: part.approval.id, approved: isApproved };
    this.#handlers.onChange();
    if (response.parts.some((other) => other.state === "approval-requested")) return;
    const parts = response.parts.filter((other) => other.state === "approval-responded");
    const message = { id: response.id, role: "assistant", parts: structuredClone(parts) };
    const requestDecisionsAgain = () => parts.forEach((other) => (other.state = "approval-requested"));
    this.#extendResponse(() => this.#api.postMessage({ id: this.id, message }), requestDecisionsAgain);
  }

  /** Close the conversation's stream. A running response continues on the server. */
  closeConversation() {
    this.isClosed = true;
    this.run?.closeStream();
  }

  /** Undo `closeConversation`, so that the action in progress follows its response again. */
  reopenConversation() {
    this.isClosed = false;
  }

  /** Replace `messages` with the stored ones. Throw an ApiError on failure. */
  async reloadMessages() {
    const storedMessages = await this.#api.listMessages(this.id);
    const lastMessage = this.messages.at(-1);
    if (storedMessages.length === 0) {
      if (isRunning(lastMessage)) markInterrupted(lastMessage);
      this.detachedMessages = [...this.detachedMessages, ...this.messages];
    } else if (isOutdatedCopy(storedMessages.at(-1), lastMessage)) {
      storedMessages.splice(-1, 1, lastMessage);
    }
    this.messages = storedMessages;
    this.#handlers.onChange();
  }

  /** Replace the last message with `message`, unless that would remove text which is already displayed. */
  updateLastMessage(message) {
    if (!isOutdatedCopy(message, this.messages.at(-1))) this.messages.splice(-1, 1, message);
    this.#handlers.onChange();
  }

  /** Return whether the server's copy of the last message has tool calls. */
  async #hasStoredToolCalls() {
    const storedMessages = await this.#api.listMessages(this.id);
    return storedMessages.length > 0 && hasToolCalls(storedMessages.at(-1));
  }

  #listMessagesBefore(message) {
    const index = this.messages.findIndex((other) => other.id === message.id);
    return this.messages.slice(0, index);
  }

  /** Apply `change`. Resolve to whether the server has accepted it, as soon as that is known. */
  #submitChange(change) {
    const { promise, resolve } = Promise.withResolvers();
    this.#runAction((run) => this.#applyChange(run, { ...change, onSettled: resolve })).then(() => resolve(false));
    return promise;
  }

  /** Start a run that adds to the last message, with the request that `sendRequest()` sends. */
  #extendResponse(sendRequest, onRejected) {
    const response = this.messages.at(-1);
    const runningResponse = { ...structuredClone(response), metadata: { ...response.metadata, status: "running" } };
    const change = { buildMessages: () => this.messages.with(-1, runningResponse), sendRequest, onRejected };
    this.#runAction((run) => this.#applyChange(run, change));
  }

  /** Call the async function `action(run)` unless another action is in progress, and display its ApiError. */
  async #runAction(action) {
    if (!this.isIdle) return;
    this.run = new Run(this.#api, this, this.#handlers);
    this.notice = "";
    this.#handlers.onChange();
    try {
      await action(this.run);
    } catch (error) {
      if (!(error instanceof ApiError)) reportError(error);
      this.notice = error.message;
    }
    await this.run.finishRun();
    this.run = null;
    this.#handlers.onChange();
  }

  /** Display `change` immediately, send it, and follow its response in `run`. Revert it if the server rejects it. */
  async #applyChange(run, change) {
    const confirmedMessages = this.messages;
    this.messages = change.buildMessages();
    this.#handlers.onChange();
    let httpResponse;
    try {
      httpResponse = await change.sendRequest(confirmedMessages.at(-1)?.id ?? "");
    } catch (error) {
      if (error.status === 0) await waitForDelay(NETWORK_ERROR_DELAY_MS);
      this.messages = confirmedMessages;
      change.onRejected?.();
      await this.#recoverFromRejection(run, change, error);
      return;
    }
    change.onSettled?.(true);
    await run.followResponse(httpResponse);
  }

  /** Reload the messages after `change` has failed with `error`, which may mean that they were outdated. */
  async #recoverFromRejection(run, change, error) {
    try {
      await this.reloadMessages();
    } catch {
      this.#reportRejection(change, error.message);
      return;
    }
    if (change.isApplied?.()) {
      change.onSettled?.(true); // only the HTTP response was lost
    } else if (error.status === CONFLICT_STATUS && change.canRepeat?.()) {
      await this.#applyChange(run, { ...change, canRepeat: undefined });
      return;
    } else {
      this.#reportRejection(change, error.status === CONFLICT_STATUS ? CONFLICT_NOTICE : error.message);
    }
    await run.followResponse(null);
  }

  #reportRejection(change, notice) {
    this.notice = notice;
    this.#handlers.onChange();
    this.#handlers.onRejection();
    change.onSettled?.(false);
  }
}

/** Return whether `copy` has less output than the running `message`, as a checkpoint or a partial replay may. */
function isOutdatedCopy(copy, message) {
  return copy.id === message?.id && isRunning(copy) && measureProgress(copy) < measureProgress(message);
}
