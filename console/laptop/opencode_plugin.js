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

export const Toolcrib = async ({ client, directory: cwd }) => {
  const roots = new Map();
  // A subagent has a session of its own, but belongs to the conversation that started it.
  async function rootOf(id) {
    if (!roots.has(id)) {
      const { data } = await client.session.get({ path: { id }, throwOnError: true });
      roots.set(id, data.parentID ? await rootOf(data.parentID) : id);
    }
    return roots.get(id);
  }
  async function hook(hook_event_name, id, fields) {
    const sessionID = await rootOf(id);
    return send({ hook_event_name, sessionID, cwd, source: sessionID === id ? "user" : "subagent", ...fields });
  }
  return {
    "tool.execute.before": async ({ tool, sessionID, callID }, { args }) => {
      const answer = await hook("tool.execute.before", sessionID, { tool, callID, args });
      if (answer.decision === "deny") throw new Error(answer.reason);
    },
    "tool.execute.after": async ({ tool, sessionID, callID, args }, result) => {
      const { output, metadata } = result ?? {};
      await hook("tool.execute.after", sessionID, { tool, callID, args, output, metadata }).catch(() => {});
    },
    "chat.message": async ({ sessionID }, { parts }) => {
      await hook("chat.message", sessionID, { parts }).catch(() => {});
    },
  };
};
