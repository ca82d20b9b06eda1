// Defines the `<sse-chat endpoint="/api/chat">` element. This is the only module that a page loads itself.
// When _ui_files.py serves it, it inserts a directory name into each relative URL that starts with one dot.
import { ChatApi } from "./api.js";
import { ChatApp } from "./chat-app.js";

const STYLE_SHEET_URLS = ["./theme.css", "./layout.css", "./messages.css"];

/** Load a constructed style sheet, which a Content-Security-Policy permits without `style-src`. */
async function loadStyleSheet(url) {
  const text = await fetch(new URL(url, import.meta.url))
    .then((httpResponse) => httpResponse.text())
    .catch(() => ""); // the page is unloading; or else the element is usable without styles
  return new CSSStyleSheet().replace(text);
}

const styleSheets = await Promise.all(STYLE_SHEET_URLS.map(loadStyleSheet));

class ChatElement extends HTMLElement {
  static observedAttributes = ["endpoint"];
  #lifetime = null;

  constructor() {
    super();
    this.attachShadow({ mode: "open" }).adoptedStyleSheets = styleSheets;
  }

  connectedCallback() {
    const defaultEndpoint = new URL("..", import.meta.url);
    const endpoint = new URL(this.getAttribute("endpoint") ?? defaultEndpoint, document.baseURI).href;
    const api = new ChatApi(endpoint, () => this.getAttribute("csrf-token"));
    this.#lifetime = new AbortController();
    const app = new ChatApp(api, endpoint, this.#lifetime.signal);
    this.shadowRoot.replaceChildren(app.element);
    if (this.autofocus) app.focusInput();
  }

  disconnectedCallback() {
    this.#lifetime.abort();
    this.#lifetime = null;
  }

  attributeChangedCallback(name, oldValue, newValue) {
    if (!this.#lifetime || oldValue === newValue) return;
    this.disconnectedCallback();
    this.connectedCallback();
  }
}

// A page may load this module from the prefixes of several services.
if (!customElements.get("sse-chat")) customElements.define("sse-chat", ChatElement);
