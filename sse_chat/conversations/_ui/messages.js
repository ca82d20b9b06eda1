// Pure functions on UI messages, which have the format of the AI SDK: `{ id, role, parts, metadata }`.

const ID_BYTE_COUNT = 16;
const CONTINUABLE_STATUSES = ["stopped", "truncated", "failed", "interrupted"];

export function generateId() {
  return crypto.getRandomValues(new Uint8Array(ID_BYTE_COUNT)).toHex();
}

/** Create a user's message with `text` and the file parts `files`. */
export function createQuestion(text, files, id = generateId()) {
  const textParts = text.trim() ? [{ type: "text", text: text.toWellFormed() }] : [];
  return { id, role: "user", parts: [...files, ...textParts] };
}

/** Create an assistant message that has no output yet. The server assigns its id. */
export function createResponse(id = null) {
  return { id, role: "assistant", parts: [], metadata: { status: "running" } };
}

export function isRunning(message) {
  return message?.metadata?.status === "running";
}

/** Mark the running `message` as interrupted, although the server may have a later state of it. */
export function markInterrupted(message) {
  Object.assign(message.metadata, { status: "interrupted", mayBeOutdated: true });
}

export function isIncomplete(message) {
  return CONTINUABLE_STATUSES.includes(message.metadata.status);
}

export function isToolPart(part) {
  return part.type.startsWith("tool-");
}

export function listFiles(message) {
  return message.parts.filter((part) => part.type === "file");
}

/** Return whether the assistant `message` has a visible tool call, or a tool result that `show` may hide. */
export function hasToolCalls(message) {
  return Boolean(message.metadata.hasToolResults) || message.parts.some(isToolPart);
}

/** Return whether `message` has visible text, a tool call or a file. Reasoning does not count. */
export function hasVisibleOutput(message) {
  return listBlocks(message).some((block) => block.type !== "reasoning");
}

/** Return whether the assistant `message` has visible output or a hidden tool result. */
export function hasOutput(message) {
  return hasVisibleOutput(message) || hasToolCalls(message);
}

/** Return a number that grows as a stream adds to `message`. */
export function measureProgress(message) {
  return message.parts.reduce((total, part) => total + (part.text?.length ?? Number(isToolPart(part))), 0);
}

/**
 * Return the parts of `message` in display order, without empty ones.
 *
 * Between two tool calls or files, all reasoning is joined into one block, and so is all text. A continuation starts a
 * new part, possibly in the middle of a word or of a code block.
 */
export function listBlocks(message) {
  const blocks = [];
  let texts = { reasoning: "", text: "" };

  function flushTexts() {
    for (const [type, text] of Object.entries(texts)) {
      if (text.trim()) blocks.push({ type, text });
    }
    texts = { reasoning: "", text: "" };
  }

  for (const part of message.parts) {
    if (part.type in texts) {
      texts[part.type] += part.text;
    } else if (isToolPart(part) || part.type === "file") {
      flushTexts();
      blocks.push(part);
    }
  }
  flushTexts();
  return blocks;
}

/** Return the text of `message` as its author wrote it, without the reasoning. */
export function getSourceText(message) {
  return listBlocks(message)
    .filter((block) => block.type === "text")
    .map((block) => block.text)
    .join("\n\n");
}
