// Runs AbstractChat, the class that useChat wraps, without React.
// Each line of stdin is a JSON command: a string sends that message, null resumes the stream, and an object is the
// response to an approval request, which is posted once no other request is open.
// The chat state is printed as one line of JSON after each change.
import { createInterface } from "node:readline";

const [majorVersion, settingsJson] = process.argv.slice(2);
const { apiUrl, chatId, headers, messages, pageScript } = JSON.parse(settingsJson);
const { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } = await import(
  `ai${majorVersion}`
);

// The names of the tools that the server asked the client to run.
const clientToolNames = [];
let finishedCommandCount = 0;

const state = {
  status: "ready",
  messages,
  pushMessage: (message) => state.replaceMessage(state.messages.length, message),
  popMessage: () => state.messages.pop(),
  replaceMessage(index, message) {
    state.messages[index] = structuredClone(message);
    printState();
  },
  snapshot: (value) => structuredClone(value),
};

class HeadlessChat extends AbstractChat {}

const chat = new HeadlessChat({
  id: chatId,
  state,
  transport: new DefaultChatTransport({ api: apiUrl, headers }),
  onToolCall({ toolCall }) {
    clientToolNames.push(toolCall.toolName);
  },
});
const resumeCommand = Promise.withResolvers();

function printState() {
  console.log(JSON.stringify({ ...state, error: state.error?.message, clientToolNames, finishedCommandCount }));
}

// Run pageScript with stubs for the useChat and useEffect hooks.
function runPageScript() {
  function setMessages(update) {
    state.messages = typeof update === "function" ? update(state.messages) : update;
    printState();
  }

  // Wait for the resume command first, so that a test can delay the resume until the response has finished.
  async function resumeStream() {
    await resumeCommand.promise;
    await chat.resumeStream();
  }

  const useChat = () => ({ setMessages, resumeStream });
  const useEffect = (effect) => effect();
  const fetchFromApi = (path) => fetch(new URL(path, apiUrl), { headers });
  const executeScript = new Function("id", "useChat", "useEffect", "fetch", pageScript);
  executeScript(chatId, useChat, useEffect, fetchFromApi);
}

async function runCommand(command) {
  if (typeof command === "string") {
    await chat.sendMessage({ text: command });
  } else if (command !== null) {
    await chat.addToolApprovalResponse(command);
    if (lastAssistantMessageIsCompleteWithApprovalResponses({ messages: chat.messages })) {
      await chat.sendMessage();
    }
  } else if (pageScript) {
    resumeCommand.resolve();
  } else {
    await chat.resumeStream();
  }
  finishedCommandCount += 1;
  printState();
}

if (pageScript) {
  runPageScript();
}
for await (const line of createInterface({ input: process.stdin })) {
  runCommand(JSON.parse(line)); // not awaited, so that stdin is still read while a response streams
}
process.exit();
