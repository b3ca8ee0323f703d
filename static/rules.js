// A replay speaks of the draft as it was, so an edit takes it away, along with any that is under way.
document.getElementById("draft").addEventListener("input", () => {
  for (const button of document.querySelectorAll("[formaction*=replay]")) htmx.trigger(button, "htmx:abort");
  const replay = document.getElementById("replay");
  if (replay.querySelector(".rule-summary")) {
    replay.replaceChildren(Object.assign(document.createElement("p"), { className: "muted", textContent: "The draft has changed. Replay it again." }));
  }
});
