// Uses the element as a user would, and posts what it displays, or the first error, to /report.

const POLL_INTERVAL_MS = 20;
const STEP_TIMEOUT_MS = 20_000;

function sendReport(report) {
  fetch("/report", { method: "POST", body: JSON.stringify(report) });
}

/** Wait for a visible element that matches `selector` and contains `text`, and return it. */
async function waitForElement(selector, text = "") {
  const deadlineMs = performance.now() + STEP_TIMEOUT_MS;
  while (performance.now() < deadlineMs) {
    const elements = document.querySelector("sse-chat").shadowRoot?.querySelectorAll(selector) ?? [];
    const match = [...elements].find((element) => element.checkVisibility() && element.textContent.includes(text));
    if (match) return match;
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
  throw new Error(`No element matches ${selector} with the text "${text}"`);
}

async function clickButton(label) {
  const button = await waitForElement("button", label);
  button.click();
}

async function askAndApprove() {
  const input = await waitForElement("textarea");
  const canvas = new OffscreenCanvas(3, 2);
  canvas.getContext("2d");
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([await canvas.convertToBlob()], "box.png", { type: "image/png" }));
  input.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
  await waitForElement(".attachment", "box.png");
  input.value = "Refund it";
  await clickButton("Send");
  await clickButton("Approve");
  await waitForElement("strong");
}

async function stopAndReport() {
  await waitForElement("strong");
  await clickButton("Stop");
  await waitForElement(".status", "Stopped");
  sendReport({
    text: (await waitForElement(".markdown")).textContent,
    boldText: (await waitForElement("strong")).textContent,
    title: (await waitForElement("nav .title")).textContent,
    previewWidth: (await waitForElement("canvas")).width,
  });
}

window.addEventListener("error", (event) => sendReport({ error: event.message }));
window.addEventListener("unhandledrejection", (event) => sendReport({ error: String(event.reason) }));
window.addEventListener("securitypolicyviolation", (event) => sendReport({ error: event.effectiveDirective }));

if (sessionStorage.getItem("isReloaded")) {
  stopAndReport();
} else {
  askAndApprove().then(() => {
    sessionStorage.setItem("isReloaded", "true");
    location.reload();
  });
}
