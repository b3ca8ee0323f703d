// The box at the head of a table ticks every row's.
document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-tick-all]")) return;
  for (const box of target.closest("table").querySelectorAll("tbody input[type=checkbox]")) box.checked = target.checked;
});

// Pausing and resuming reload the page, which would take a key that was just made with it.
document.addEventListener("htmx:confirm", (event) => {
  if (!event.target.matches("[data-reloads]") || !document.getElementById("new-key")) return;
  if (!confirm("This reloads the page, and the new key cannot be shown again. Have you copied it?")) event.preventDefault();
});

// A note that is typed and not sent outlasts the reload that follows another form of the page.
for (const field of document.querySelectorAll("[data-draft]")) {
  const key = `draft ${field.dataset.draft}`;
  field.value ||= sessionStorage.getItem(key) ?? "";
  field.addEventListener("input", () => sessionStorage.setItem(key, field.value));
  field.form.addEventListener("htmx:beforeOnLoad", ({ detail }) => {
    if (detail.xhr.status < 400) sessionStorage.removeItem(key);
  });
}

// A test's list of tools keeps the rows that have every typed word.
document.addEventListener("input", ({ target }) => {
  if (!target.matches("[data-filters]")) return;
  const words = target.value.toLowerCase().split(/\s+/);
  const rows = [...document.getElementById(target.dataset.filters).rows];
  for (const row of rows) {
    const text = `${row.textContent} ${row.dataset.tags}`.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  const count = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  document.getElementById("trial-count").textContent = target.value ? count : "";
});

// A test's tags go in and out of the form's Include.
const include = document.querySelector(".entry-form [name=include]");
const included = () => include.value.split("\n").map((line) => line.trim()).filter(Boolean);
const tagPattern = (button) => `tag:${button.dataset.tag.replace(/[*?[]/g, "[$&]")}`;

function markTags() {
  const lines = included();
  for (const button of document.querySelectorAll("[data-tag]")) button.ariaPressed = lines.includes(tagPattern(button));
}

if (include) {
  include.addEventListener("input", markTags);
  document.addEventListener("htmx:afterSettle", markTags);
  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-tag]");
    if (!button) return;
    const pattern = tagPattern(button);
    const others = included().filter((line) => line !== pattern && line !== "*");
    include.value = (included().includes(pattern) ? others : [...others, pattern]).join("\n");
    markTags();
  });
}
