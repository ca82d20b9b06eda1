// The button that copies a message's source text.
import { createButton } from "./dom.js";

const FEEDBACK_DURATION_MS = 2000;

/** Create a button that copies the result of `getText()`, and then briefly shows the outcome. */
export function createCopyButton(getText) {
  const button = createButton("Copy", async () => {
    try {
      await navigator.clipboard.writeText(getText());
      button.textContent = "Copied";
    } catch {
      button.textContent = isSecureContext ? "The browser refused to copy" : "Copying requires HTTPS";
    }
    setTimeout(() => (button.textContent = "Copy"), FEEDBACK_DURATION_MS);
  });
  return button;
}
