"""ms-swift's gym environments: one instance for each episode, which gives its prompts and its rewards."""

import logging
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from rlft.arguments.turns import GYM_SCHEDULER
from rlft.arguments.values import did_you_mean
from rlft.data.layouts import Message, structured
from rlft.data.replies import filled_columns
from rlft.errors import UserError
from rlft.plugins import describe
from rlft.turns.protocol import RolloutInferRequest
from rlft.turns.scheduler import MultiTurnScheduler, multi_turns

logger = logging.getLogger(__name__)

# Environments by the names that --gym_env and a row's env_config use. Plugins add theirs.
envs: dict[str, Any] = {}


class Env:
    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config

    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict, str]:
        """The first observation, a dict that is not used, and a system prompt, which may be empty."""
        raise NotImplementedError("an environment needs a `reset` method")

    async def step(self, action: list[Message]) -> tuple[str, float, bool, dict]:
        """For the conversation so far: the next observation, a reward, whether it is over, and a dict for rewards."""
        raise NotImplementedError("an environment needs a `step` method")

    async def close(self) -> None:
        """Called once, however the episode ended."""


@dataclass
class _Game:
    env: Env
    observation: str | None = None  # None lets the model go on with its reply
    rewards: list[float] = field(default_factory=list)
    infos: list[dict] = field(default_factory=list)


class GYMScheduler(MultiTurnScheduler):
    def __init__(self, *args: Any, gym_env: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gym_env_name = gym_env
        self._games: dict[str, _Game] = {}
        if gym_env:
            _find(gym_env)

    def _create_env(self, env_config: dict[str, Any]) -> Env:
        return _find(env_config.get("name") or self.gym_env_name)(env_config)

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        for request in requests:
            columns = filled_columns(request.data_dict, "env_config")
            env_config = structured(request.data_dict, columns[0], dict) if columns else {}
            game = self._games[request.uuid] = _Game(self._create_env(env_config))
            observation, _, system = await game.env.reset(request)
            request.messages = [{"role": "system", "content": system}] if system else []
            request.messages.append({"role": "user", "content": observation})

    async def on_turn_end(self, infer_request: Any, response_choice: Any, current_turn: int) -> dict[str, Any]:
        game = self._games[infer_request.uuid]
        game.observation, reward, done, info = await game.env.step(deepcopy(infer_request.messages))
        game.rewards.append(float(reward))
        game.infos.append(info)
        infos = {"total_reward": sum(game.rewards), "step_rewards": game.rewards, "trajectory_info": game.infos}
        return {"done": done, "rollout_infos": infos | {"gym_done": done}}

    def step(self, infer_request: Any, response_choice: Any, current_turn: int) -> dict[str, Any]:
        if (observation := self._games[infer_request.uuid].observation) is not None:
            infer_request.messages.append({"role": "user", "content": observation})
        return {"infer_request": infer_request}

    async def on_trajectory_end(self, infer_request: Any) -> None:
        if game := self._games.pop(infer_request.uuid, None):
            try:
                await game.env.close()
            except Exception as error:  # the episode is complete, and still good to train on
                logger.warning("An environment failed to close: %s", describe(error))


def _find(name: str | None) -> Any:
    """A name may come from a dataset, so it is only looked up, never imported."""
    if name not in envs:
        problem = (
            f"Unknown environment {name!r}.{did_you_mean(str(name), envs)}" if name else "No environment is named."
        )
        raise UserError(
            f"{problem} Name one in --gym_env or in each row's env_config. rlft has none built in, and "
            f"--external_plugins registered: {', '.join(envs) or 'none'}."
        )
    return envs[name]


multi_turns[GYM_SCHEDULER] = GYMScheduler
