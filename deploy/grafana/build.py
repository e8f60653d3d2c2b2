"""Writes dashboards/inferlane.json with grafana-foundation-sdk. Run it after changing a panel here."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

TARGET = Path(__file__).parent / "dashboards" / "inferlane.json"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
BROKERS = 'instance=~"$broker"'
MODELS = BROKERS + ', model=~"$model"'
PARTS = {
    "queue": "queue_wait_seconds",
    "batch wait": "batch_wait_seconds",
    "preparation": "batch_prepare_seconds",
    "run": "batch_run_seconds",
}


def now(name, by="", how="sum", where=MODELS):
    return f"{how}{f' by ({by}) ' if by else ''}(inferlane_{name}{{{where}}})"


def rate(name, by="", where=MODELS):
    return f"sum{f' by ({by}) ' if by else ''}(rate(inferlane_{name}{{{where}}}[$__rate_interval]))"


def mean(name, by=""):
    return f"{rate(name + '_sum', by)} / {rate(name + '_count', by)}"


def quantile(share, name, by=""):
    return f"histogram_quantile({share}, {rate(name + '_bucket', f'le, {by}' if by else 'le')})"


def outcomes(matcher, name="requests_total", by=""):
    return rate(name, by, f"{MODELS}, outcome{matcher}")


def filled(panel, title, description, queries, width):
    for letter, (legend, expression) in zip("ABCD", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend))
    return panel.title(title).description(description).datasource(SOURCE).span(width)


def figure(title, description, unit, expression, red_from=None):
    steps = [model.Threshold(color="green" if red_from else "text")]
    steps += [model.Threshold(value=red_from, color="red")] if red_from else []
    return (
        filled(stat.Panel(), title, description, {title: expression}, 4)
        .height(4)
        .unit(unit)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .color_mode(options.BigValueColorMode.VALUE)
        .graph_mode(options.BigValueGraphMode.AREA)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def graph(title, description, unit, queries, width=8, stacked=False):
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    stacking = options.StackingMode.NORMAL if stacked else options.StackingMode.NONE
    return (
        filled(timeseries.Panel(), title, description, queries, width)
        .height(8)
        .unit(unit)
        .min(0)
        .fill_opacity(40 if stacked else 0)
        .show_points(options.VisibilityMode.NEVER)
        .stacking(common.StackingConfig().mode(stacking))
        .legend(legend.placement(options.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
    )


def overview():
    errors = outcomes('!="ok"')
    yield figure("Requests", "That ended, with any outcome.", "reqps", rate("requests_total"))
    text = "The share of requests that ended in an error, drops and deadline misses included."
    yield figure("Errors", text, "percentunit", f"{errors} / {rate('requests_total')}", 0.05)
    text = "From admission to outcome."
    yield figure("Latency, p99", text, "s", quantile(0.99, "request_duration_seconds"))
    text = "How long the oldest queued request has waited for a worker."
    yield figure("Queue age", text, "s", now("queue_oldest_age_seconds", how="max"), 1)
    workers = now("worker_memory_bytes", "worker", "max", BROKERS)
    yield figure("Workers", "Connected to any broker.", "none", f"count({workers}) or vector(0)")
    text = "Models and pipelines that no broker has a worker for."
    yield figure("Unserved models", text, "none", f"sum(1 - {now('model_ready', 'model', 'max')})", 1)
    queries = {"{{outcome}}": rate("requests_total", "outcome") + " > 0"}
    yield graph("Requests by outcome", "ok, or an error code.", "reqps", queries, stacked=True)
    queries = {
        f"{{{{model}}}} p{percent}": quantile(percent / 100, "request_duration_seconds", "model")
        for percent in (50, 99)
    }
    yield graph("Latency", "From admission to outcome.", "s", queries)
    queries = {
        "deadline misses": outcomes('="deadline_exceeded"'),
        "dropped or refused": outcomes('=~"dropped|overloaded"'),
        "redelivered": rate("redeliveries_total"),
    }
    text = "Misses and drops mean too little capacity. Redeliveries mean lost workers."
    yield graph("Misses, drops and redeliveries", text, "reqps", queries)


def where_the_time_goes():
    text = "The queue's part is a request's; the others are a batch's. Choose one model to read it."
    parts = {part: mean(name) for part, name in PARTS.items()}
    yield graph("Mean time by part", text, "s", parts, stacked=True)
    yield graph("p99 by part", text, "s", {part: quantile(0.99, name) for part, name in PARTS.items()})
    queries = {"{{model}}/{{node}}": quantile(0.99, "node_duration_seconds", "model, node")}
    yield graph("Pipeline nodes, p99", "From inputs to outputs. Empty without pipelines.", "s", queries)
    for title, text, unit, name, how in (
        ("Queue age", "The oldest request's wait. Scale on this.", "s", "queue_oldest_age_seconds", "max"),
        ("Queue depth", "Requests waiting for a worker.", "short", "queue_requests", "sum"),
        ("Queue size", "Of the requests waiting for a worker.", "bytes", "queue_bytes", "sum"),
        (
            "Reorder depth",
            "Outcomes behind an earlier one, or a consumer.",
            "short",
            "reorder_requests",
            "sum",
        ),
    ):
        yield graph(title, text, unit, {"{{model}}": now(name, "model", how)}, width=6)


def batching():
    text = "The mean, without filler. It should rise with the load."
    yield graph("Rows in a batch", text, "short", {"{{model}}": mean("batch_rows", "model")})
    text = "full; ready, with no cause to wait; waited long enough; a deadline; or a retry after a failure."
    yield graph(
        "Why batches left", text, "ops", {"{{reason}}": rate("batches_total", "reason")}, stacked=True
    )
    filler = rate("filler_rows_total", "model")
    queries = {"{{model}}": f"{filler} / ({filler} + {rate('batch_rows_sum', 'model')})"}
    yield graph("Filler", "The share of rows that only made up a fixed batch size.", "percentunit", queries)


def streams():
    def worst(title, description, unit, expression, width=8, legend="{{stream}}"):
        return graph(
            title, f"{description} The 20 highest.", unit, {legend: f"topk(20, {expression})"}, width
        )

    text = "The age of the oldest request whose outcome is not yet published."
    yield worst("Lag", text, "s", now("stream_lag_seconds", "stream", "max"))
    text = "Of streams that have not ended."
    idle, ended = (now(f"stream_{state}_seconds", "stream", "min") for state in ("idle", "ended"))
    yield worst("Time since input", text, "s", f"{idle} unless {ended} < {idle}")
    text = "Results that the slowest consumer has yet to take."
    yield worst("Consumer lag", text, "short", now("stream_consumer_lag_results", "stream", "max"))
    results = outcomes('="ok"', "stream_requests_total", "stream")
    yield worst("Results", "Published without an error.", "reqps", results)
    text = "The share of a stream's requests that say it has no input. A camera that is down has 100%."
    text += " So has sink:NAME, for a sink that cannot publish."
    failed = outcomes('="upstream"', "stream_requests_total", "stream")
    total = outcomes('!=""', "stream_requests_total", "stream")
    yield worst("Failing sources and sinks", text, "percentunit", f"{failed} / {total}")
    errors = outcomes('!="ok"', "stream_requests_total", "stream, outcome")
    yield worst("Errors", "Empty until a stream has one.", "reqps", errors, legend="{{stream}} {{outcome}}")


def workers():
    queries = {"{{worker}}": rate("worker_busy_seconds_total", "worker", BROKERS)}
    yield graph("Busy share", "Time spent preparing and running batches.", "percentunit", queries)
    queries = {"{{worker}}": now("worker_stalled_seconds", "worker", "max", BROKERS)}
    yield graph("Time without progress", "While holding work. It should stay near one run.", "s", queries)
    queries = {"{{worker}}": now("worker_memory_bytes", "worker", "max", BROKERS)}
    yield graph("Memory", "Resident, on the host.", "bytes", queries)
    queries = {"{{model}} on {{device}}": now("workers", "model, device", "max")}
    yield graph("Workers by model", "At the broker that has most.", "short", queries)
    queries = {"restarts": f"max(increase(inferlane_worker_restarts_total{{{BROKERS}}}[10m]))"}
    yield graph("Restarts in 10 minutes", "Workers that died, hung or were cut off.", "short", queries)
    kinds = prometheus.Dataquery().ref_id("A").expr(now("model_workers", "model, provider, version", "max"))
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": "workers"}}
    yield (
        filled(table.Panel(), "Providers and versions", "What is really in use.", {}, 8)
        .height(8)
        .with_target(kinds.instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=columns))
    )
    queries = {"{{instance}}": rate("broker_process_cpu_seconds_total", "instance", BROKERS)}
    yield graph("Broker CPU", "Of one core. Near 100%, add a broker.", "percentunit", queries, 12)
    queries = {"{{instance}}": now("broker_process_resident_memory_bytes", "instance", where=BROKERS)}
    yield graph("Broker memory", "Resident.", "bytes", queries, 12)


def choice(name, query):
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def build():
    board = (
        dashboard.Dashboard("Inferlane")
        .uid("inferlane")
        .tags(["inferlane"])
        .refresh("10s")
        .time("now-30m", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(choice("broker", "label_values(inferlane_pending_requests, instance)"))
        .with_variable(choice("model", "label_values(inferlane_requests_total, model)"))
    )
    for section in (overview, where_the_time_goes, batching, streams, workers):
        board.with_row(dashboard.Row(section.__name__.replace("_", " ").capitalize()))
        for panel in section():
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels, 1):
        panel.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    TARGET.write_text(build())
