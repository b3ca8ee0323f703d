// The overview reloads itself, but not unseen, and not from under a reader who is pointing, tabbing or selecting.
document.addEventListener("htmx:beforeRequest", (event) => {
  const overview = event.detail.elt;
  const inUse = overview.querySelector(".plot:hover, a:focus-visible") || !getSelection().isCollapsed;
  if (overview.id === "overview" && (document.hidden || inUse)) event.preventDefault();
});
