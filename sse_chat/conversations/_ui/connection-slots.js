// A limit on the number of streams that all tabs of one site keep open.
//
// A browser opens at most six HTTP/1.1 connections to a host. If streams occupied all of them, Stop and every other
// request to the site would wait for a response to end.

const SLOT_COUNT = 4;
const READ_DURATION_WITHOUT_SLOT_MS = 500;

/**
 * Call the async function `readStream(signal)`, and return its result.
 *
 * If other tabs hold every slot, `signal` is aborted after a short time, and the caller must resume the stream later.
 */
export async function runWithConnectionSlot(readStream) {
  const protocol = performance.getEntriesByType("navigation")[0]?.nextHopProtocol;
  const unlimitedSignal = new AbortController().signal;
  // Locks are available only in a secure context, which includes localhost.
  if (protocol === "h2" || protocol === "h3" || !navigator.locks) return readStream(unlimitedSignal);
  for (let slotIndex = 0; slotIndex < SLOT_COUNT; slotIndex++) {
    const outcome = await navigator.locks.request(`sse-chat-stream-${slotIndex}`, { ifAvailable: true }, async (lock) =>
      lock ? { result: await readStream(unlimitedSignal) } : null,
    );
    if (outcome) return outcome.result;
  }
  return readStream(AbortSignal.timeout(READ_DURATION_WITHOUT_SLOT_MS));
}
