// The inbox's keyboard shortcuts and live updates. A held call's receipt page uses the same decision form, and so this script too.
(() => {
  const READ_DELAY_MS = 700; // A request is on screen this long before anything can decide it.
  const POLL_MS = 2000;
  const byId = (id) => document.getElementById(id);
  const rows = () => [...document.querySelectorAll("[data-row]")];
  const shownId = () => byId("request")?.dataset.id;
  const hasUnsentEdit = () => Boolean(byId("edited")) && byId("edited").value !== byId("edited").defaultValue;
  let openRequests = 0;
  let isLocked = true;
  let readTimer;

  // What was typed is kept in the tab's storage, so that it outlasts other requests, other pages and Back.
  const draftKey = (id, fieldId) => `draft ${(byId("inbox") ?? byId("decide")).dataset.user} ${id} ${fieldId}`;
  const fields = () => document.querySelectorAll("#decide textarea");

  function saveDraft(field) {
    const key = draftKey(byId("decide").dataset.id, field.id);
    showUnsentEdit(); // First, so that an edit blocks a plain approval even if the storage is full.
    if (field.value === field.defaultValue) sessionStorage.removeItem(key);
    else sessionStorage.setItem(key, field.value);
    markRows();
  }

  function lock(locked) {
    isLocked = locked;
    for (const button of document.querySelectorAll("#decide button[name=choice]")) {
      button.disabled = locked || !byId("stale").hidden || (button.matches("[data-unedited]") && hasUnsentEdit());
    }
  }

  // An unsent edit keeps the editor open, and disables the buttons that would approve the arguments without it.
  function showUnsentEdit() {
    if (byId("unsent")) byId("unsent").hidden = !hasUnsentEdit();
    if (hasUnsentEdit()) byId("editor").open = true;
    lock(isLocked);
  }

  function closeEditor() {
    if (!hasUnsentEdit()) byId("editor")?.removeAttribute("open");
  }

  function discardEdit() {
    byId("edited").value = byId("edited").defaultValue;
    saveDraft(byId("edited"));
    closeEditor();
    restartReadDelay();
  }

  // The highlight follows the request that is on screen, never one that has only been asked for.
  function markRows() {
    for (const row of rows()) {
      row.ariaCurrent = row.dataset.row === shownId() ? "true" : null;
      row.querySelector("[data-unsent]").hidden = sessionStorage.getItem(draftKey(row.dataset.row, "edited")) === null;
    }
  }

  function markLoading(chosen) {
    for (const row of rows()) row.classList.toggle("loading", row === chosen);
  }

  // The second of two quick presses or clicks must not land on the request that has only just come up.
  function restartReadDelay() {
    lock(true);
    clearTimeout(readTimer);
    if (!document.hidden && !openRequests) readTimer = setTimeout(() => lock(false), READ_DELAY_MS);
  }

  function showRequest() {
    for (const field of fields()) field.value = sessionStorage.getItem(draftKey(byId("decide").dataset.id, field.id)) ?? field.value;
    showUnsentEdit();
    markRows();
    const current = document.querySelector("[data-row][aria-current]");
    const list = current?.closest("ol");
    if (list) list.scrollTop = Math.max(Math.min(list.scrollTop, current.offsetTop), current.offsetTop + current.offsetHeight - list.clientHeight);
    restartReadDelay();
  }

  // While the warning of values with no source, or else the end of the arguments, is off screen, the key scrolls to it.
  function approve() {
    const button = document.querySelector("#decide button[value=approve]");
    if (!button?.checkVisibility()) return;
    if (hasUnsentEdit()) return byId("unsent").scrollIntoView({ block: "center" });
    if (button.disabled) return restartReadDelay(); // Repeated presses only restart the delay.
    const { bottom } = (document.querySelector(".unsourced") ?? byId("arguments")).getBoundingClientRect();
    if (bottom > 0 && bottom <= innerHeight) return button.click();
    scrollBy(0, Math.min(bottom - innerHeight * 0.7, innerHeight * 0.8));
    restartReadDelay();
  }

  function move(step) {
    const all = rows();
    const from = all.find((row) => row.matches(".loading")) ?? all.find((row) => row.ariaCurrent);
    const next = all[all.indexOf(from) + step];
    (next ?? (step > 0 ? byId("beyond") : null))?.click();
  }

  function denying(on) {
    byId("deny-hint").hidden = !on;
    byId("note-hint").hidden = on;
  }

  function showNew() {
    if (!byId("inbox") || openRequests) return;
    const stayOnRequest = byId("decide") && byId("stale").hidden;
    htmx.ajax("get", byId(stayOnRequest ? "decide" : "inbox").dataset.url, { source: "#inbox", target: "#inbox", swap: "outerHTML" });
  }

  const KEYS = {
    j: () => move(1),
    k: () => move(-1),
    n: showNew,
    a: approve,
    d() {
      if (!byId("note")) return;
      closeEditor();
      byId("note").focus();
      denying(true);
    },
    e() {
      byId("editor")?.setAttribute("open", "");
      byId("edited")?.focus();
    },
  };

  function keyInField(event, field) {
    if (event.key === "Escape") {
      field.blur();
      closeEditor();
    } else if (event.key === "Enter" && !event.shiftKey) {
      const denies = !byId("deny-hint").hidden;
      if (!denies && !((event.ctrlKey || event.metaKey) && byId("editor")?.open)) return;
      event.preventDefault();
      if (!event.repeat) document.querySelector(`#decide button[value=${denies ? "deny" : "edit"}]`).click();
    }
  }

  document.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.target.matches("#decide textarea")) return keyInField(event, event.target);
    if (event.target.closest("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!Object.hasOwn(KEYS, event.key)) {
      // Someone who types a sentence outside the note must not approve with its first "a".
      if (event.key.length === 1 && !event.target.closest("button")) restartReadDelay();
      return;
    }
    event.preventDefault();
    if ("jk".includes(event.key) || !(openRequests || event.repeat)) KEYS[event.key]();
  });

  document.addEventListener("input", ({ target }) => target.matches("#decide textarea") && saveDraft(target));
  document.addEventListener("focusout", ({ target }) => target.id === "note" && byId("deny-hint") && denying(false));
  document.addEventListener("click", (event) => {
    const { target } = event;
    if (target.id === "show-new") showNew();
    if (target.id === "discard") discardEdit();
    if (target.closest("#editor > summary") && hasUnsentEdit()) event.preventDefault();
    if (target.closest("[data-row]")) markLoading(target.closest("[data-row]")); // So that quick presses add up.
  });
  document.addEventListener("htmx:beforeOnLoad", ({ target, detail }) => {
    if (!target.closest("#decide") || detail.xhr.status !== 200) return;
    for (const field of fields()) sessionStorage.removeItem(draftKey(byId("decide").dataset.id, field.id));
  });
  document.addEventListener("visibilitychange", restartReadDelay);
  document.addEventListener("htmx:afterSwap", ({ target }) => {
    if (!["inbox", "request"].includes(target.id)) return;
    // htmx would put the caret back, into the next request's note.
    if (document.activeElement.id !== "search") byId("request")?.focus({ preventScroll: true });
    showRequest();
  });
  document.addEventListener("htmx:beforeSend", ({ detail }) => {
    openRequests++;
    restartReadDelay();
    detail.xhr.addEventListener("loadend", () => {
      openRequests--;
      if (!openRequests) markLoading(null);
      restartReadDelay();
    });
  });

  // With no request on screen, the page says either that nothing waits or that the listed calls wait for others.
  function emptyPaneIsWrong(updates) {
    if (!rows().length) return updates.new > 0;
    return updates.waits_for_you || rows().every((row) => row.matches(".ended"));
  }

  // Updates mark the rows that are on the page, and never move them.
  function applyUpdates(updates, decide) {
    for (const row of rows()) {
      const state = updates.ended[row.dataset.row];
      row.classList.toggle("ended", Boolean(state));
      if (state) row.querySelector("[data-status]").textContent = state;
    }
    if (byId("show-new")) Object.assign(byId("show-new"), { hidden: !updates.new, textContent: `${updates.new} new` });
    if (byId("none-held")) byId("none-held").hidden = updates.new > 0;
    if (!shownId() && emptyPaneIsWrong(updates)) showNew();
    if (!updates.request) return;
    decide.dataset.step = updates.request.step;
    if (!updates.request.stale) return void (byId("votes").innerHTML = updates.request.votes);
    byId("stale").firstElementChild.textContent = updates.request.stale;
    byId("stale").hidden = false;
    lock(true);
  }

  async function poll() {
    const [inbox, decide] = [byId("inbox"), byId("decide")];
    if (!inbox && !decide) return;
    const query = new URLSearchParams(rows().map((row) => ["row", row.dataset.row]));
    const { id = "", step, version } = decide?.dataset ?? {};
    for (const [name, value] of Object.entries({ request: id, step, version, newest: inbox?.dataset.newest })) query.set(name, value ?? "");
    const { updatesUrl } = (inbox ?? decide).dataset;
    if (inbox && !shownId()) query.set("idle", "1");
    const updates = document.hidden && !hasLostTouch() ? null : await pollJson("inbox", `${updatesUrl}?${query}`);
    if (updates && !openRequests && inbox === byId("inbox") && decide === byId("decide")) applyUpdates(updates, decide);
    setTimeout(poll, POLL_MS);
  }

  showRequest();
  setTimeout(poll, POLL_MS);
})();
