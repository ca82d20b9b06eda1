// The reader of a UI message stream. It builds only the parts that the element displays: text, reasoning, files,
// sources and tool calls. Unlike `GET /{id}/messages`, it omits `step-start` and `data-*` parts, the `id` and `state`
// of text and reasoning, and the `reason` of an approval.

const DATA_PREFIX = "data: ";
const TERMINAL_CHUNK_TYPES = ["finish", "abort", "error"];
const TOOL_STATES_BY_CHUNK_TYPE = {
  "tool-input-start": "input-streaming",
  "tool-input-available": "input-available",
  "tool-approval-request": "approval-requested",
  "tool-approval-response": "approval-responded",
  "tool-output-available": "output-available",
  "tool-output-error": "output-error",
  "tool-output-denied": "output-denied",
};

/** Yield the JSON chunks in the body of `httpResponse`, until the body ends or fails, or `signal` is aborted. */
export async function* readChunks(httpResponse, signal) {
  const reader = httpResponse.body.pipeThrough(new TextDecoderStream(), { signal }).getReader();
  let incompleteLine = "";
  try {
    while (true) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      const lines = value.split("\n");
      lines[0] = incompleteLine + lines[0];
      incompleteLine = lines.pop();
      for (const line of lines) {
        if (line.startsWith(`${DATA_PREFIX}{`)) yield JSON.parse(line.slice(DATA_PREFIX.length));
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // a stream that has failed cannot be cancelled
  }
}

export function isTerminalChunk(chunk) {
  return TERMINAL_CHUNK_TYPES.includes(chunk.type);
}

/** Update the assistant message `message` with `chunk`. */
export function applyChunk(message, chunk) {
  const { parts } = message;
  if (chunk.messageMetadata) message.metadata = chunk.messageMetadata;
  switch (chunk.type) {
    case "text-start":
    case "reasoning-start":
      parts.push({ type: chunk.type.replace("-start", ""), text: "" });
      break;
    case "text-delta":
    case "reasoning-delta":
      parts.at(-1).text += chunk.delta; // the server closes each part before it starts another
      break;
    case "file":
    case "source-url":
    case "source-document":
      parts.push(chunk);
      break;
    default:
      if (chunk.type in TOOL_STATES_BY_CHUNK_TYPE) applyToolChunk(parts, chunk);
  }
}

function applyToolChunk(parts, chunk) {
  const { type, toolName, approvalId, approved, ...fields } = chunk;
  const toolCallId = chunk.toolCallId ?? approvalId;
  let part = parts.findLast((candidate) => candidate.toolCallId === toolCallId);
  if (!part) {
    part = { type: `tool-${toolName}`, toolCallId };
    parts.push(part);
  }
  Object.assign(part, fields, { state: TOOL_STATES_BY_CHUNK_TYPE[type] });
  if (approvalId) part.approval = { id: approvalId, approved };
}
