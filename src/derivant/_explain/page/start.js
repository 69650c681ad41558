// The first view.
function showFirstView() {
  state.opened = new Set(data.opened);
  $("reshapes").checked = state.reshapes = data.reshapes;
  draw();
  choose(-1);
  showStart();
  if (faults.length) bringIntoView(itemFor(firstNode(faults[0].n)), { centre: true });
}

$("reset").addEventListener("click", showFirstView);
$("reshapes").parentElement.hidden = !rows.some((row) => row.reshape);
drawTimeline();
linkReports();
showFirstView();
// A notebook may lay its frame out only later.
new ResizeObserver(() => (JSON.stringify(camera) === startingCamera ? showStart() : pan(0, 0))).observe($("window"));
