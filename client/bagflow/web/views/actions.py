"""Cancel, retry and forget, which do just what the commands of those names do."""

from aiohttp import web

from bagflow.api.bag import AsyncBag
from bagflow.api.finder import BagFinder
from bagflow.errors import Error
from bagflow.web.views.visit import Visit, http_status
from bagflow_common.text import counted, harmless


async def act(visit: Visit) -> web.Response:
    """The answer has a message for the user and, if the view is gone, the address to go to."""
    notes: list[str] = []
    try:
        bag = AsyncBag(BagFinder(visit.site.target, notes.append), await (await visit.bag()).remote())
        outcome = await _perform(visit, bag)
    except Error as error:
        return web.json_response({"message": harmless(str(error))}, status=http_status(error))
    finally:
        visit.watch.expire()
    address = visit.site.guard.url("bags") if visit.request.match_info["action"] == "forget" else None
    return web.json_response({"message": harmless("; ".join([outcome, *notes])), "address": address})


async def _perform(visit: Visit, bag: AsyncBag) -> str:
    match visit.request.match_info["action"], visit.request.match_info.get("task"):
        case "cancel", None:
            return f"Cancelled {counted((await bag.cancel()).cancelled, 'task')}"
        case "cancel", str(task):
            await bag.cancel(int(task))
            return f"Cancelled task {task}, unless it had ended"
        case "retry", _:
            form = await visit.request.post()
            timeout, memory = (str(form.get(name, "")).strip() or None for name in ("timeout", "memory"))
            return f"{counted((await bag.retry(timeout=timeout, memory=memory)).pending, 'task')} to run"
    await bag.forget()
    return f"Forgot {bag.name or bag.id}"
