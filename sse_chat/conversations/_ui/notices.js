// The sentences that explain a response's state to the user.
import { hasVisibleOutput, isToolPart } from "./messages.js";

export const CONFLICT_NOTICE = "This conversation has changed elsewhere, or is still busy. Check it, then try again.";
export const DETACHED_NOTICE = "The server no longer has the messages above, so the model does not receive them.";
export const REPEATED_TOOL_NOTICE = "This response ran tools. They are not undone, and the model may run them again.";
export const UNSENT_NOTICE = "The page was reloaded before your message was sent. Send it again.";

const STALL_THRESHOLD_MS = 5000;
const MILLISECONDS_PER_SECOND = 1000;
const EMPTY_RESPONSE_NOTICE = "The model's response was empty.";
const INTERRUPTED_RESPONSE_NOTICE = "The response was interrupted.";
const CAUSES_BY_ERROR_TYPE = {
  AllProvidersFailedError: "Every model failed.",
  AuthenticationError: "The model's vendor rejected the API key.",
  BadRequestError: "The model's vendor rejected the request.",
  BusyError: "The server is busy.",
  ConfigError: "The model does not accept this message or one of its attachments.",
  ContextLengthError: "This message is too long for the model.",
  DeadlineError: "The model took too long.",
  MalformedError: "The model's response could not be read.",
  ModerationError: "The vendor's content filter blocked this message.",
  NetworkError: "The model cannot be reached.",
  ProtocolError: "The model's response could not be read.",
  QuotaError: "The account is out of credit or quota.",
  RateLimitError: "The model is receiving too many requests.",
  ServerError: "The model's server had an error.",
  TooManyTurnsError: "The model used too many steps.",
  TruncatedError: INTERRUPTED_RESPONSE_NOTICE,
};
const NOTICES_BY_FINISH_REASON = {
  length: "The response reached the token limit.",
  content_filter: "The vendor's content filter ended this response.",
  pause_turn: "The vendor paused this response.",
};

/** Return the notice for the finished assistant `message`, or "". Only the last one has advice for the next step. */
export function describeResponse(message, isLast) {
  const { status, lastRun } = message.metadata;
  switch (status) {
    case "failed":
      return describeFailure(message, isLast);
    case "interrupted":
      return "The server stopped before this response was complete.";
    case "truncated":
      return NOTICES_BY_FINISH_REASON[lastRun?.finishReason] ?? "This response may be incomplete.";
    case "complete":
      return hasVisibleOutput(message) ? "" : EMPTY_RESPONSE_NOTICE;
    default:
      return "";
  }
}

/** Return the notice for the regeneration `message`, which had no output and was replaced by the previous response. */
export function describeDiscardedResponse(message) {
  return `The previous response was kept. ${describeResponse(message, true)}`.trim();
}

/** Return the notice for a stop request that has failed with the ApiError `error`. */
export function describeStopError(error) {
  return `The response was not stopped. ${error.message}`;
}

/** Return the notice for the running `message`, which `run` follows, or "". */
export function describeProgress(message, run) {
  if (run.isStopping) return "";
  if (run.isReconnecting) return "The connection to the server was lost. Reconnecting…";
  const idleTimeMs = performance.now() - run.lastActivityTimeMs;
  if (idleTimeMs > STALL_THRESHOLD_MS && !isWaitingForTool(message)) {
    return `No output from the model for ${Math.round(idleTimeMs / MILLISECONDS_PER_SECOND)} s. Wait, or press Stop.`;
  }
  if (!run.retry) return "";
  const { errorType, delaySeconds } = run.retry;
  const cause = errorType ? getCause(errorType) : EMPTY_RESPONSE_NOTICE;
  const roundedSeconds = Math.round(delaySeconds);
  return roundedSeconds >= 1 ? `${cause} Trying again in ${roundedSeconds} s…` : `${cause} Trying again…`;
}

/** Return the line below the finished assistant `message`: who responded, the token count and the timings. */
export function describeStatistics(message) {
  const { status, usage, models = [], lastRun, droppedMessageCount } = message.metadata;
  const items = [
    status === "stopped" && "Stopped",
    ...models.map(({ provider, model }) => `${provider}/${model}`),
    lastRun?.firstTokenSeconds && `first token ${Math.round(lastRun.firstTokenSeconds * MILLISECONDS_PER_SECOND)} ms`,
    usage?.completion_tokens && `${usage.estimated ? "about " : ""}${usage.completion_tokens} tokens`,
    lastRun?.tokensPerSecond && `${lastRun.tokensPerSecond.toFixed(1)} tokens/s`,
    lastRun?.durationSeconds && `${lastRun.durationSeconds.toFixed(1)} s`,
    droppedMessageCount && `${droppedMessageCount} earlier messages were not sent to the model`,
  ];
  return items.filter(Boolean).join(" · ");
}

function describeFailure(message, isLast) {
  const { errorType, errorText, retryAfterSeconds, isQuestionOmitted } = message.metadata.lastRun ?? {};
  const sentences = [
    errorType === "NetworkError" && hasVisibleOutput(message) ? INTERRUPTED_RESPONSE_NOTICE : getCause(errorType),
    isLast && retryAfterSeconds && `Try again in ${retryAfterSeconds} s.`,
    isQuestionOmitted && "The model will not see this message in the rest of the conversation.",
  ];
  return [sentences.filter(Boolean).join(" "), errorText].filter(Boolean).join("\n");
}

function getCause(errorType) {
  return CAUSES_BY_ERROR_TYPE[errorType] ?? "The request failed.";
}

function isWaitingForTool(message) {
  return message.parts.some((part) => isToolPart(part) && /^(input-available|approval-responded)$/.test(part.state));
}
