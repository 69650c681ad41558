// The memory timeline. Each bar leads to the operation at which it is reached.
function drawTimeline() {
  const moments = data.timeline, chart = $("timeline");
  $("memory").hidden = !moments.length;
  if (!moments.length) return;
  const peak = moments.reduce((most, [bytes]) => Math.max(most, bytes), 0);
  const caption = `Memory, forward and then backward: peak ${formatBytes(peak)} by the graph's count`;
  $("moment").textContent = caption;
  chart.setAttribute("viewBox", `0 0 ${moments.length} 100`);
  chart.setAttribute("aria-valuemin", 0);
  chart.setAttribute("aria-valuemax", moments.length - 1);
  const bars = moments.map(([bytes, node], x) => {
    const height = (100 * bytes) / (peak || 1), side = isBackward(node) ? "backward" : "forward";
    return add(chart, "rect", { class: side, x, y: 100 - height, width: 1.05, height });
  });

  let pointed = moments.findIndex(([bytes]) => bytes === peak);
  function pointAt(position) {
    bars[pointed].classList.remove("pointed");
    pointed = clamp(position, 0, moments.length - 1);
    bars[pointed].classList.add("pointed");
    const [bytes, node] = moments[pointed], { scope } = rows[rowNumber(node)];
    const text = `${formatBytes(bytes)} at ${face(node).title}${scope && ` in ${scope}`}`;
    $("moment").textContent = `${text}; the peak is ${formatBytes(peak)}`;
    chart.setAttribute("aria-valuenow", pointed);
    chart.setAttribute("aria-valuetext", text);
  }
  function pointUnder(event) {
    const { left, width } = chart.getBoundingClientRect();
    pointAt(Math.floor(((event.clientX - left) / width) * moments.length));
  }

  chart.addEventListener("focus", () => pointAt(pointed));
  chart.addEventListener("pointermove", pointUnder);
  chart.addEventListener("click", (event) => {
    pointUnder(event);
    reveal(moments[pointed][1]);
  });
  chart.addEventListener("keydown", (event) => {
    const steps = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };
    if (event.key in steps) pointAt(pointed + steps[event.key]);
    else if (event.key === "Enter" || event.key === " ") reveal(moments[pointed][1]);
    else return;
    event.preventDefault();
  });
}
