// Written by `toolcrib connect`, which replaces or removes this file. It sends opencode's tool calls to Toolcrib.
import { spawn } from "node:child_process";

const [program, ...words] = COMMAND;

// Resolves to the hook command's answer. Any failure is a denial.
function send(payload) {
  return new Promise((resolve) => {
    const deny = (reason) => resolve({ decision: "deny", reason: reason || "Toolcrib's hook failed." });
    const child = spawn(program, words);
    let output = "";
    let errors = "";
    child.on("error", (error) => deny(`Toolcrib's hook could not start: ${error.message}`));
    child.stdout.setEncoding("utf8").on("data", (text) => (output += text));
    child.stderr.setEncoding("utf8").on("data", (text) => (errors += text));
    child.on("close", (status) => {
      try {
        status === 0 ? resolve(JSON.parse(output)) : deny(errors.trim());
      } catch {
        deny();
      }
    });
    child.stdin.on("error", () => {}); // The exit status says what went wrong.
    child.stdin.end(JSON.stringify(payload));
  });
}

export const Toolcrib = async ({ directory: cwd }) => {
  const report = (payload) => send(payload).catch(() => {});
  return {
    "tool.execute.before": async ({ tool, sessionID, callID }, { args }) => {
      const answer = await send({ hook_event_name: "tool.execute.before", sessionID, cwd, tool, callID, args });
      if (answer.decision === "deny") throw new Error(answer.reason);
    },
    "tool.execute.after": async ({ tool, sessionID, callID, args }, result) => {
      const { output, metadata } = result ?? {};
      await report({ hook_event_name: "tool.execute.after", sessionID, cwd, tool, callID, args, output, metadata });
    },
    "chat.message": async ({ sessionID }, { parts }) => {
      await report({ hook_event_name: "chat.message", sessionID, cwd, parts });
    },
  };
};
