// Helpers that create DOM nodes. No module parses HTML, so a user's or a model's text is always text.

/** Create a `tagName` element with `properties`, such as `className`, and with `children`. */
export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Create a button that calls `handleClick`. The second click of a double click is ignored. */
export function createButton(label, handleClick, properties = {}) {
  const button = createElement("button", { type: "button", ...properties }, label);
  button.addEventListener("click", (event) => {
    // The first click may have put another button under the pointer.
    if (event.detail <= 1) handleClick();
  });
  return button;
}

/** Create a link to `url` that opens a new tab, or plain text if `url` is not an HTTP or HTTPS URL. */
export function createLink(url, label) {
  if (!["http:", "https:"].includes(URL.parse(url)?.protocol)) return createElement("span", {}, label);
  return createElement("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, label);
}

/** Set the text of `element`. If the text only grows, the user's selection is preserved. */
export function setText(element, text) {
  const currentText = element.textContent;
  if (text === currentText) return;
  if (currentText && text.startsWith(currentText)) {
    element.lastChild.appendData(text.slice(currentText.length));
  } else {
    element.textContent = text;
  }
}

/** Make `children` the children of `parent`. Unlike `replaceChildren`, this preserves the focus and the selection. */
export function updateChildren(parent, children) {
  const expectedChildren = new Set(children);
  for (const child of [...parent.childNodes]) {
    if (!expectedChildren.has(child)) child.remove();
  }
  let nextChild = parent.firstChild;
  for (const child of children) {
    if (child === nextChild) nextChild = child.nextSibling;
    else parent.insertBefore(child, nextChild);
  }
}

/** Return whether `event` is an Enter that submits a text area, rather than a line break or the end of IME input. */
export function isSubmitKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing;
}
