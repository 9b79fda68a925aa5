"""Write a plan as the C functions that a CPU kernel library exports."""

from __future__ import annotations

from tvmops.formats.plan import STATUS, Plan, Size

_FORMS = {"min": "least({}, {})", "max": "greatest({}, {})", "?": "({} ? {} : {})"}

#: Goes once before any number of plans.
PREAMBLE = """\
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int32_t Task(int64_t *frame, int64_t task, void *scratch);
typedef int32_t Launch(Task *, int64_t *frame, int64_t tasks, int64_t threads, int64_t scratch, int32_t flush);

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
"""

_SOURCE = """
{declarations}

static int64_t {prefix}_derive(int64_t *frame, const void *given) {{
  memcpy(frame, given, {given} * sizeof *frame);
{derived}
  return {workspace_size};
}}

int64_t {prefix}_workspace_size(const void *given) {{
  int64_t frame[{slots}];
  return {prefix}_derive(frame, given);
}}

int32_t {prefix}_run(const void *given) {{
  int64_t frame[{slots}];
  int64_t bytes = {prefix}_derive(frame, given);
  void *own = NULL;
  if (bytes && !{workspace}) {{
    if (!(own = malloc(bytes))) return -1;
    {workspace} = (intptr_t)own;
  }}
  Launch *launch = (Launch *)(intptr_t){launcher};
  int32_t failure = 0;
{launches}
  free(own);
  return failure ? failure : (int32_t){status};
}}
"""


def render(plan: Plan, prefix: str) -> str:
    """C source for `plan`. A caller that passes no workspace gets one from ``malloc``."""
    names = [*plan.slots, *(name for name, _ in plan.derived)]

    def text(size: Size) -> str:
        if isinstance(size, int):
            return f"INT64_C({size})"
        if isinstance(size, str):
            return f"frame[{names.index(size)}]"
        operation, *operands = size
        return _FORMS.get(str(operation), f"({{}} {operation} {{}})").format(*map(text, operands))

    return _SOURCE.format(
        prefix=prefix,
        declarations="\n".join(f'__attribute__((visibility("hidden"))) Task {one.kernel};' for one in plan.launches),
        given=len(plan.slots),
        slots=len(names),
        derived="\n".join(f"  {text(name)} = {text(size)};" for name, size in plan.derived),
        workspace_size=text(plan.workspace),
        workspace=text("workspace"),
        launcher=text("launcher"),
        status=text(STATUS),
        launches="\n".join(
            f"  if (!failure && !{text(STATUS)}) failure = launch({launch.kernel}, frame, {text(launch.tasks)}, "
            f"{text('threads')}, {launch.scratch}, {int(launch.flush_subnormals)});"
            for launch in plan.launches
        ),
    )
