// Throttles rendering, so that its frequency does not depend on the token rate.

const MIN_DELAY_MS = 30;
const MAX_DELAY_MS = 1000;
// The delay after a render grows by this multiple of the time that the render took.
const DELAY_FACTOR = 4;

/** Return a function that requests a call of `renderView()`. Requests during the delay after a call are coalesced. */
export function createRenderScheduler(renderView) {
  let isScheduled = false;
  let earliestTimeMs = 0;

  function runRender() {
    isScheduled = false;
    const startTimeMs = performance.now();
    renderView();
    const endTimeMs = performance.now();
    earliestTimeMs = endTimeMs + Math.min(MAX_DELAY_MS, MIN_DELAY_MS + DELAY_FACTOR * (endTimeMs - startTimeMs));
  }

  return function requestRender() {
    if (isScheduled) return;
    isScheduled = true;
    setTimeout(runRender, earliestTimeMs - performance.now());
  };
}
