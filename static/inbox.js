// The inbox's keys and its news. A held call's receipt page uses the same decision form, and so this script too.
(() => {
  const LOOK_MS = 700; // A request is on screen this long before anything can decide it.
  const NEWS_MS = 2000;
  const byId = (id) => document.getElementById(id);
  const rows = () => [...document.querySelectorAll("[data-row]")];
  const drafts = new Map(); // what was typed, by request and field, kept while moving through the list
  let underWay = 0;
  let looking;

  function lock(locked) {
    for (const button of document.querySelectorAll("#decide button")) button.disabled = locked || !byId("stale").hidden;
  }

  // The second of two quick presses or clicks must not land on the request that has only just come up.
  function startLooking() {
    lock(true);
    clearTimeout(looking);
    if (!document.hidden && !underWay) looking = setTimeout(() => lock(false), LOOK_MS);
  }

  function draftKey(field) {
    const { id, version } = byId("decide").dataset;
    return `${id} ${field.id} ${field.id === "edited" ? version : ""}`;
  }

  function arrived() {
    for (const field of document.querySelectorAll("#decide textarea")) field.value = drafts.get(draftKey(field)) ?? field.value;
    const current = document.querySelector("[data-row][aria-current]");
    const list = current?.closest("ol");
    if (list) list.scrollTop = Math.max(Math.min(list.scrollTop, current.offsetTop), current.offsetTop + current.offsetHeight - list.clientHeight);
    startLooking();
  }

  // While the end of the arguments is off screen, the key scrolls towards it instead.
  function approve() {
    const button = document.querySelector("#decide button[value=approve]");
    if (!button?.checkVisibility()) return;
    if (button.disabled) return startLooking(); // Drumming on the key decides nothing.
    const { bottom } = byId("arguments").getBoundingClientRect();
    if (bottom > 0 && bottom <= innerHeight) return button.click();
    scrollBy(0, Math.min(bottom - innerHeight * 0.7, innerHeight * 0.8));
    startLooking();
  }

  function move(step) {
    const all = rows();
    const next = all[all.findIndex((row) => row.ariaCurrent) + step];
    (next ?? (step > 0 ? byId("beyond") : null))?.click();
  }

  function denying(on) {
    byId("deny-hint").hidden = !on;
    byId("note-hint").hidden = on;
  }

  function showNew() {
    if (!byId("inbox") || underWay) return;
    const shown = byId("decide") && byId("stale").hidden ? `/${byId("decide").dataset.id}` : "";
    htmx.ajax("get", `/inbox${shown}`, { source: "#inbox", target: "#inbox", swap: "outerHTML" });
  }

  const KEYS = {
    j: () => move(1),
    k: () => move(-1),
    n: showNew,
    a: approve,
    d() {
      if (!byId("note")) return;
      byId("editor")?.removeAttribute("open");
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
      field.closest("#editor")?.removeAttribute("open");
    } else if (event.key === "Enter" && !event.shiftKey) {
      const inEditor = field.closest("#editor");
      if (inEditor ? !(event.ctrlKey || event.metaKey) : byId("deny-hint").hidden) return;
      event.preventDefault();
      if (!event.repeat) field.form.querySelector(`button[value=${inEditor ? "edit" : "deny"}]`).click();
    }
  }

  document.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.target.matches("#decide textarea")) return keyInField(event, event.target);
    if (event.target.closest("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!Object.hasOwn(KEYS, event.key)) {
      // Someone who types a sentence outside the note must not approve with its first "a".
      if (event.key.length === 1 && !event.target.closest("button")) startLooking();
      return;
    }
    event.preventDefault();
    if ("jk".includes(event.key) || !(underWay || event.repeat)) KEYS[event.key]();
  });

  document.addEventListener("input", ({ target }) => target.closest("#decide") && drafts.set(draftKey(target), target.value));
  document.addEventListener("focusout", ({ target }) => target.id === "note" && byId("deny-hint") && denying(false));
  document.addEventListener("click", ({ target }) => {
    if (target.id === "show-new") showNew();
    const chosen = target.closest("[data-row]"); // It is marked before it has loaded, so that quick presses add up.
    if (chosen) for (const row of rows()) row.ariaCurrent = row === chosen ? "true" : null;
  });
  document.addEventListener("visibilitychange", startLooking);
  document.addEventListener("htmx:afterSwap", ({ target }) => {
    if (!["inbox", "request"].includes(target.id)) return;
    // htmx would put the caret back, into the next request's note.
    if (document.activeElement.id !== "search") byId("request")?.focus({ preventScroll: true });
    arrived();
  });
  document.addEventListener("htmx:beforeSend", ({ detail }) => {
    underWay++;
    startLooking();
    detail.xhr.addEventListener("loadend", () => {
      underWay--;
      startLooking();
    });
  });

  // News marks what is on the page, and moves none of it.
  function tell(news, decide) {
    for (const row of rows()) {
      const state = news.ended[row.dataset.row];
      row.classList.toggle("ended", Boolean(state));
      if (state) row.querySelector("[data-status]").textContent = state;
    }
    if (byId("show-new")) Object.assign(byId("show-new"), { hidden: !news.new, textContent: `${news.new} new` });
    if (news.new && byId("inbox") && !byId("request") && !rows().length) showNew();
    if (!news.request) return;
    decide.dataset.step = news.request.step;
    if (!news.request.stale) return void (byId("votes").innerHTML = news.request.votes);
    byId("stale").firstElementChild.textContent = news.request.stale;
    byId("stale").hidden = false;
    lock(true);
  }

  async function listen() {
    const [inbox, decide] = [byId("inbox"), byId("decide")];
    if (!inbox && !decide) return;
    const query = new URLSearchParams(rows().map((row) => ["row", row.dataset.row]));
    const { id = "", step, version } = decide?.dataset ?? {};
    for (const [name, value] of Object.entries({ request: id, step, version, newest: inbox?.dataset.newest })) query.set(name, value ?? "");
    const answer = document.hidden ? null : await fetch(`/inbox/news?${query}`, { redirect: "manual" }).catch(() => null);
    const news = answer?.ok && (await answer.json().catch(() => null));
    if (news && !underWay && inbox === byId("inbox") && decide === byId("decide")) tell(news, decide);
    setTimeout(listen, NEWS_MS);
  }

  arrived();
  setTimeout(listen, NEWS_MS);
})();
