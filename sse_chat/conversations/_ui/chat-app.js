// Connects the conversation, the message list, the composer and the conversation list of one element.
import { Composer } from "./composer.js";
import { ConversationList } from "./conversation-list.js";
import { Conversation } from "./conversation.js";
import { createButton, createElement, setText } from "./dom.js";
import { MessageList } from "./message-list.js";
import { createQuestion, generateId } from "./messages.js";
import { UNSENT_NOTICE, describeStopError } from "./notices.js";
import { createRenderScheduler } from "./render-scheduler.js";
import { waitForDelay } from "./run.js";
import { loadTabState, saveTabState } from "./tab-storage.js";

const STALL_CHECK_INTERVAL_MS = 1000;
const CONFIRMATION_RETRY_DELAY_MS = 3000;

/** The user interface for the routes at `endpoint`, which `api` calls. It runs until `signal` is aborted. */
export class ChatApp {
  #api;
  #endpoint;
  #signal;
  #conversation = null;
  #messageList = null;
  #conversationList;
  #unconfirmedQuestions = new Set();
  #isStateRestored = false;
  #requestRender = createRenderScheduler(() => this.#renderApp());
  #composer = new Composer({
    canSend: () => this.#conversation.isIdle,
    onSend: (text, files) => this.#sendQuestion(text, files),
    onStop: () => this.#conversation.run?.stopResponse(),
  });
  #listButton = createButton("Chats", () => this.#setListOpen(this.#listButton.ariaExpanded !== "true"), {
    className: "list-toggle",
  });
  #noticeElement = createElement("p", { className: "notice failed", role: "alert" });
  #mainElement = createElement("div", { className: "main" }, this.#noticeElement, this.#composer.element);

  constructor(api, endpoint, signal) {
    this.#api = api;
    this.#endpoint = endpoint;
    this.#signal = signal;
    this.#conversationList = new ConversationList(api, {
      onSelect: (id) => this.#switchConversation(id),
      onDelete: (id) => id === this.#conversation.id && this.#openConversation(null),
    });
    const header = createElement(
      "header",
      {},
      this.#listButton,
      createElement("slot", { name: "title" }, "Chat"),
      createButton("New chat", () => this.#switchConversation(null)),
    );
    const listElement = this.#conversationList.element;
    this.element = createElement("div", { className: "app" }, header, listElement, this.#mainElement);
    this.#setListOpen(false);
    this.#addListeners(signal);
    this.#restoreState();
  }

  focusInput() {
    this.#composer.input.focus({ preventScroll: true });
  }

  #addListeners(signal) {
    this.#mainElement.addEventListener("keydown", (event) => this.#messageList.scroller.handleKey(event));
    this.#mainElement.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    this.#mainElement.addEventListener("drop", (event) => {
      if (event.dataTransfer.files.length === 0) return;
      event.preventDefault();
      this.#composer.attachFiles([...event.dataTransfer.files]);
    });
    document.addEventListener("selectionchange", () => this.#messageList.scroller.handleSelectionChange(), { signal });
    document.addEventListener("visibilitychange", () => this.#saveState(), { signal });
    window.addEventListener("pagehide", () => this.#saveState(), { signal });
    const stallTimer = setInterval(() => this.#conversation.isBusy && this.#requestRender(), STALL_CHECK_INTERVAL_MS);
    signal.addEventListener("abort", () => {
      clearInterval(stallTimer);
      this.#saveState();
      this.#conversation.closeConversation();
    });
  }

  /** Open the tab's previous conversation. Restore its text once the server has confirmed that the user is the same. */
  async #restoreState() {
    const { ownerDigest, conversationId = null, draft, unconfirmedQuestions } = loadTabState(this.#endpoint);
    this.#conversationList.refreshList();
    this.#openConversation(conversationId);
    const isSameOwner = (await this.#api.waitForOwnerDigest()) === ownerDigest;
    if (this.#signal.aborted) return;
    if (isSameOwner) {
      if (draft) this.#composer.restoreDraft(draft, []);
      for (const question of unconfirmedQuestions) this.#restoreUnsentQuestion(question);
    }
    this.#isStateRestored = true;
    this.#saveState();
  }

  /** Return the unconfirmed `question` of the previous page to the composer, unless the server has stored it. */
  async #restoreUnsentQuestion(question) {
    this.#unconfirmedQuestions.add(question);
    let storedMessages;
    while (!storedMessages) {
      storedMessages = await this.#api
        .listMessages(question.conversationId)
        .catch(() => waitForDelay(CONFIRMATION_RETRY_DELAY_MS));
      if (this.#signal.aborted) return;
    }
    this.#unconfirmedQuestions.delete(question);
    if (storedMessages.some((message) => message.id === question.id)) return;
    if (question.conversationId !== this.#conversation.id) this.#openConversation(question.conversationId);
    this.#composer.restoreDraft(question.text, []);
    this.#conversation.notice = UNSENT_NOTICE;
    this.#requestRender();
  }

  #saveState() {
    const currentState = {
      ownerDigest: this.#api.ownerDigest,
      draft: this.#composer.input.value,
      unconfirmedQuestions: [...this.#unconfirmedQuestions],
    };
    // Until the user is known, the stored text must stay as it is, because it may belong to the same user.
    const state = this.#isStateRestored ? currentState : loadTabState(this.#endpoint);
    saveTabState(this.#endpoint, { ...state, conversationId: this.#conversation.id });
  }

  #switchConversation(id) {
    this.#setListOpen(false);
    this.#openConversation(id);
    this.focusInput();
  }

  /** Load and display the conversation `id`, or a new one if `id` is null. */
  #openConversation(id) {
    const conversation = new Conversation(this.#api, id ?? generateId(), {
      onChange: this.#requestRender,
      onRejection: () => this.#showConversation(conversation, messageList),
    });
    const messageList = new MessageList(conversation);
    // A new conversation is loaded too, to obtain the CSRF token, or to learn that the user must sign in.
    conversation.loadMessages();
    this.#showConversation(conversation, messageList);
  }

  /** Replace the displayed conversation with `conversation`, whose view is `messageList`. */
  #showConversation(conversation, messageList) {
    if (conversation === this.#conversation || this.#signal.aborted) return;
    this.#composer.cancelPendingSend();
    this.#conversation?.closeConversation();
    this.#messageList?.element.remove();
    this.#conversation = conversation;
    this.#messageList = messageList;
    conversation.reopenConversation();
    this.#mainElement.prepend(messageList.element);
    this.#conversationList.setCurrentId(conversation.id);
    this.#saveState();
    this.#renderApp();
  }

  async #sendQuestion(text, files) {
    const question = createQuestion(text, files);
    const unconfirmedQuestion = { id: question.id, conversationId: this.#conversation.id, text };
    this.#unconfirmedQuestions.add(unconfirmedQuestion);
    this.#messageList.scroller.jumpToEnd();
    this.focusInput();
    const isStored = await this.#conversation.sendQuestion(question);
    this.#unconfirmedQuestions.delete(unconfirmedQuestion);
    if (isStored) this.#conversationList.refreshList();
    else this.#composer.restoreDraft(text, files);
  }

  #setListOpen(isOpen) {
    this.#listButton.ariaExpanded = isOpen;
    this.element.classList.toggle("list-open", isOpen);
  }

  #renderApp() {
    const { isBusy, run, notice } = this.#conversation;
    const focusedElement = this.element.getRootNode().activeElement;
    this.#messageList.renderMessages();
    this.#composer.renderButtons({ isBusy, isStopping: isBusy && run.isStopping });
    setText(this.#noticeElement, isBusy && run.stopError ? describeStopError(run.stopError) : notice);
    // The button that the user has pressed may have disappeared.
    if (focusedElement && !focusedElement.checkVisibility()) this.focusInput();
  }
}
