// Sorting, filtering, alignment and zoom for the lists that pairs.html renders. User text is never parsed as HTML.
const INITIAL_PAIR_COUNT = 12;
const SORT_KEYS = {
  copies: (card) => -card.closest(".group").dataset.copies,
  score: (card) => +card.dataset.score,
  fraction: (card) => -card.dataset.fraction,
  index: (card) => +card.dataset.index,
};

const dialog = document.querySelector("dialog.zoom");
let zoomedCard;

function createButton(className, textContent) {
  return Object.assign(document.createElement("button"), { type: "button", className, textContent });
}

// The panel is built here, so that the file has no second copy of either image.
function addAlignedPanel(panels) {
  const [sample, train] = panels.children;
  const panel = document.querySelector("#aligned-panel").content.firstElementChild.cloneNode(true);
  const frame = sample.querySelector(".frame").cloneNode(true);
  const image = panel.querySelector("image");
  image.setAttribute("href", train.querySelector("img").src);
  if (panels.dataset.alignment) image.setAttribute("transform", panels.dataset.alignment);
  else panel.querySelector(".train-label").textContent = "Train, resized";
  frame.querySelector("img").after(panel.querySelector(".warped"));
  panel.querySelector(".stage").append(frame);
  panels.append(panel);
}

function flipAlignedPanel(container) {
  const button = container.querySelector(".flip");
  if (button) button.ariaPressed = button.ariaPressed !== "true";
}

function listMatchingCards(list) {
  return [...list.querySelectorAll(".pair:not([hidden])")];
}

function zoomCard(card) {
  zoomedCard = card;
  const cards = listMatchingCards(card.closest(".pair-list"));
  const clone = card.cloneNode(true);
  clone.classList.remove("overflow");
  clone.querySelector(".open-zoom").remove();
  const panels = clone.querySelector(".panels");
  if (panels && !panels.dataset.alignment) addAlignedPanel(panels);
  const hadFocus = dialog.querySelector(".content").contains(document.activeElement);
  dialog.querySelector(".content").replaceChildren(card.closest(".group").querySelector("h3").cloneNode(true), clone);
  dialog.querySelector("output").value = `${cards.indexOf(card) + 1} of ${cards.length}`;
  if (!dialog.open) dialog.showModal();
  else if (hadFocus) dialog.querySelector(".close-zoom").focus();
}

function stepZoom(offset) {
  const cards = listMatchingCards(zoomedCard.closest(".pair-list"));
  zoomCard(cards.at((cards.indexOf(zoomedCard) + offset) % cards.length));
}

function initializeList(list) {
  const controls = list.querySelector(".controls");
  const showAll = list.querySelector(".show-all");
  const cards = [...list.querySelectorAll(".pair")];
  const getValue = (name) => controls.querySelector(`[name=${name}]`).value;
  let maxPairCount = INITIAL_PAIR_COUNT;

  function matchesFilters(card) {
    const kind = getValue("kind");
    const names = [card, card.closest(".group").querySelector("h3")].map((node) => node.querySelector(".name"));
    return (
      (kind === "all" || (kind === "copies" ? card.dataset.kind !== "" : card.dataset.kind === kind)) &&
      names.some((name) => name.textContent.toLowerCase().includes(getValue("name").trim().toLowerCase()))
    );
  }

  function updateList() {
    const getKey = SORT_KEYS[getValue("sort")];
    for (const card of cards) card.hidden = !matchesFilters(card);
    // A group is ranked by its first card that passes the filters.
    const sorted = cards.toSorted((first, second) => first.hidden - second.hidden || getKey(first) - getKey(second));
    for (const [group, members] of Map.groupBy(sorted, (card) => card.closest(".group"))) {
      group.querySelector(".cards").append(...members);
      group.hidden = members[0].hidden;
      group.parentElement.append(group);
    }
    const matching = listMatchingCards(list);
    matching.forEach((card, index) => card.classList.toggle("overflow", index >= maxPairCount));
    controls.querySelector("output").value = `${matching.length} of ${cards.length} pairs`;
    showAll.textContent = `Show all ${matching.length} pairs`;
    showAll.hidden = matching.length <= maxPairCount;
  }

  for (const card of cards) {
    const panels = card.querySelector(".panels");
    if (panels?.dataset.alignment) addAlignedPanel(panels);
    if (card.querySelector(".panels, .cells")) card.querySelector("figcaption").prepend(createButton("open-zoom", "Zoom"));
  }
  controls.hidden = cards.length < 2;
  controls.addEventListener("input", updateList);
  showAll.addEventListener("click", () => {
    maxPairCount = Infinity;
    updateList();
  });
  list.addEventListener("click", ({ target }) => {
    if (target.closest(".flip")) flipAlignedPanel(target.closest(".pair"));
    else if (target.closest(".stage, .open-zoom")) zoomCard(target.closest(".pair"));
  });
  list.classList.add("interactive");
  updateList();
}

dialog.addEventListener("click", ({ target }) => {
  if (target === dialog || target.closest(".close-zoom")) dialog.close();
  else if (target.dataset.step) stepZoom(+target.dataset.step);
  else if (target.closest(".flip, .aligned .stage")) flipAlignedPanel(dialog);
});
dialog.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (offset) stepZoom(offset);
  else if (event.key.toLowerCase() === "f") flipAlignedPanel(dialog);
});
document.querySelectorAll(".pair-list").forEach(initializeList);
