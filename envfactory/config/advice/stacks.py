"""Stacks that are legal, but probably not what their author meant."""

import itertools
import warnings
from collections.abc import Iterator, Sequence

from gymnasium import spaces

from envfactory.config.advice import Advice, unsilenced
from envfactory.config.advice.layout import Layout
from envfactory.config.settings import WarningName
from envfactory.pipeline.plan import Group, Plan
from envfactory.spaces.encoding import digest
from envfactory.spaces.nest import nest_of
from envfactory.stages.normalize import MeanStd
from envfactory.stages.params import format_value
from envfactory.stages.rewards import ClipReward
from envfactory.stages.spec import Spec
from envfactory.stages.wrapper import limit_when_skipping

_TIGHT_REWARD_CLIP = 5  # normalised rewards pass this seldom, so a wider clip only catches outliers
_LIMIT_IN_FRAMES = 100_000  # Atari's usual limit is 108,000 frames; nobody means that many steps

_STANDARDISED: dict[WarningName, tuple[tuple[str, ...], str]] = {
    "normalized_categories": (
        ("one-hot", "mask", "agent id"),
        "Zeros and ones then drift as the statistics do, and a rare 1 becomes huge",
    ),
    "normalized_image": (("image",), "A pixel that seldom changes becomes huge when it does"),
}


def stack_warnings(plan: Plan, silence: Sequence[WarningName]) -> list[Advice]:
    found = [*_frame_limits(plan.blueprint.stacks["wrappers"]), *_mixed_teams(plan)]
    for group in plan.all_groups:
        found += [*_standardised(group), *_hidden_normalizers(group), *_orders(group)]
    return unsilenced(found, silence)


def warn_of_stacks(plan: Plan, silence: Sequence[WarningName], stacklevel: int) -> None:
    """As Python warnings. `stacklevel` counts from the caller."""
    for advice in stack_warnings(plan, silence):
        warnings.warn(str(advice), UserWarning, stacklevel=stacklevel + 1)


def _pairs(specs: Sequence[Spec], first: str, *later: str) -> Iterator[tuple[Spec, Spec]]:
    return (
        (one, other) for one, other in itertools.combinations(specs, 2) if one.type == first and other.type in later
    )


def _move(spec: Spec, side: str, anchor: Spec) -> tuple[str, ...]:
    """The overrides that put a stage before or after another, which may be in another stack."""
    place = f"{anchor.stack}.{spec.name}"
    settings = [f"~{spec.path}", *(f"{place}.{key}={format_value(value)}" for key, value in spec.changed().items())]
    return *(settings if spec.stack != anchor.stack else ()), f"{place}.{side}={anchor.name}"


def _frame_limits(wrappers: Sequence[Spec]) -> Iterator[Advice]:
    for limit, skipping in _pairs(wrappers, "time_limit", "frame_skip", "max_and_skip"):
        steps, skip = limit.params["steps"], skipping.params["skip"]
        if skip > 1 and steps < _LIMIT_IN_FRAMES:
            reason = (
                f"{limit.path} is inside {skipping.path}, so it counts frames: "
                f"episodes end after {limit_when_skipping(steps, skip):,} agent steps, not {steps:,}."
            )
            yield Advice("time_limit_counts_frames", reason, _move(limit, "after", skipping))


def _mixed_teams(plan: Plan) -> Iterator[Advice]:
    """Agents of unlike spaces may well be rivals. A stage that names its `agents` has said that they are not."""
    for spec in plan.blueprint.stacks["rewards"]:
        kinds = {group.pool: group for group in plan.groups if spec in group.specs}
        unlike = {(digest(one.raw_observation_space), digest(one.raw_action_space)) for one in kinds.values()}
        if spec.type == "team" and spec.agents is None and len(unlike) > 1:
            first, *others = kinds.values()
            reason = (
                f"{spec.path} pools the rewards of {first.name} with those of {', '.join(one.name for one in others)}. "
                "If they are rivals, each is paid for the other's wins. Name the team in agents, with [*] for all."
            )
            yield Advice(
                "team_spans_groups", reason, (f"{spec.path}.agents={format_value([*map(str, first.agents)])}",)
            )


def _orders(group: Group) -> Iterator[Advice]:
    for agent_id, pad in _pairs([step.spec for step in group.observations], "agent_id", "pad"):
        reason = (
            f"{agent_id.path} comes before {pad.path}, so agents of different widths have their ids in different "
            "columns, where others have features."
        )
        yield Advice("agent_id_before_pad", reason, _move(agent_id, "after", pad))
    for clip, unsquash in _pairs([step.spec for step in group.actions], "clip", "unsquash"):
        if clip.params["low"] is not None or clip.params["high"] is not None:
            continue
        reason = (
            f"{clip.path} comes before {unsquash.path}, so it clips to -1 and 1, not to the env's bounds. "
            "That adds nothing, since unsquash clips."
        )
        yield Advice("clip_before_unsquash", reason, (f"~{clip.path}",))


def _hidden_normalizers(group: Group) -> Iterator[Advice]:
    for normalize, later in _pairs([step.spec for step in group.rewards], "normalize", "sign", "clip"):
        if later.type == "sign":
            reason = f"{later.path} follows {normalize.path}, and scaling never changes a sign: it has no effect."
            yield Advice("hidden_reward_normalizer", reason, (f"~{normalize.path}",))
        elif (bound := max(map(abs, ClipReward(**later.params).interval))) < _TIGHT_REWARD_CLIP:
            reason = (
                f"{later.path} follows {normalize.path} and cuts its output at {bound:g}, "
                "so the clip sets the scale of large rewards, and the normaliser doesn't."
            )
            yield Advice("hidden_reward_normalizer", reason, _move(later, "before", normalize))


def _standardised(group: Group) -> Iterator[Advice]:
    places = [place for place, step in enumerate(group.observations) if isinstance(step.stage, MeanStd)]
    if not places:
        return
    layout = Layout(group)
    for place, (name, (kinds, harm)) in itertools.product(places, _STANDARDISED.items()):
        step = group.observations[place]
        leaves = [layout.labels[place][path] for path in step.stage.selection.paths]  # type: ignore[attr-defined]
        hit = sorted({label for labels in leaves for label in set(labels[layout.where(labels, kinds)].tolist())})
        if hit:
            what = ", ".join(f"{layout.origins[label].name} ({layout.origins[label].kind})" for label in hit)
            yield Advice(name, f"{step.spec.path} standardises {what}. {harm}.", _spare(group, layout, place))


def _spare(group: Group, layout: Layout, place: int) -> tuple[str, ...]:
    """Overrides that keep the `mean_std` at `place` to plain values: by keys, by going earlier, or by going."""
    spec = group.observations[place].spec
    for earlier in reversed(range(place + 1)):
        step = group.observations[earlier]
        nest = nest_of(step.before)
        boxes = [path for path, leaf in zip(nest.paths, nest.leaves, strict=True) if isinstance(leaf, spaces.Box)]
        mixed = [path for path in boxes if not layout.where(layout.labels[earlier][path], ("values", "padding")).all()]
        plain = {path[:1] for path in boxes} - {path[:1] for path in mixed}
        if plain and (not mixed or isinstance(step.before, spaces.Dict)):
            keys = (
                [f"{step.spec.stack}.{spec.name}.keys={format_value(sorted(key for (key,) in plain))}"] if mixed else []
            )
            return *(_move(spec, "before", step.spec) if earlier < place else ()), *keys
    return (f"~{spec.path}",)
