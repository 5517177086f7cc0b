# The public names. Type checkers and editors read this file, and so does __init__.py, which loads
# each name on first use. A name is public for one of the three reasons below.

__version__: str

# isort: off

# Users call it.
from .training import train_rl as train_rl, Run as Run
from .stored_runs import evaluate as evaluate, export as export
from .deploy.saved_policy import load_policy as load_policy
from .errors import ConfigError as ConfigError, RunError as RunError

# Users name it in gin.
from .algorithms.ppo import PPO as PPO
from .algorithms.lagrangian_ppo import LagrangianPPO as LagrangianPPO
from .algorithms.mappo import MAPPO as MAPPO
from .algorithms.a2c import A2C as A2C, REINFORCE as REINFORCE
from .algorithms.awr import AWR as AWR
from .algorithms.dqn import DQN as DQN
from .algorithms.pqn import PQN as PQN
from .algorithms.vdn import VDN as VDN
from .algorithms.td3 import DDPG as DDPG, TD3 as TD3
from .algorithms.td7 import TD7 as TD7
from .algorithms.sac import SAC as SAC, REDQ as REDQ, DroQ as DroQ
from .algorithms.crossq import CrossQ as CrossQ
from .algorithms.tqc import TQC as TQC
from .algorithms.bc import BC as BC
from .algorithms.cql import CQL as CQL
from .algorithms.iql import IQL as IQL
from .curiosity.episodic import EpisodicCuriosity as EpisodicCuriosity
from .curiosity.icm import ICM as ICM
from .curiosity.rnd import RND as RND
from .networks.encoders import (
    NatureCNN as NatureCNN,
    MotionCNN as MotionCNN,
    ImpalaCNN as ImpalaCNN,
    SmallCNN as SmallCNN,
)
from .experience.samplers import (
    Uniform as Uniform,
    WithoutReplacement as WithoutReplacement,
    Slices as Slices,
)
from .experience.prioritized import Prioritized as Prioritized, LossAdjusted as LossAdjusted
from .experience.hindsight import Hindsight as Hindsight
from .envs.vector.subproc import SubprocVecEnv as SubprocVecEnv
from .envs.vector.grouped import ThreadedVecEnv as ThreadedVecEnv, DummyVecEnv as DummyVecEnv
from .envs.vector.ray_backend import RayVecEnv as RayVecEnv
from .envs.native.backend import NativeVecEnv as NativeVecEnv
from .envs.atari import Atari as Atari
from .envs.bit_flip import BitFlip as BitFlip
from .envs.doom import Doom as Doom
from .envs.maze import Maze as Maze
from .envs.offers import Offers as Offers
from .envs.wrappers import FrameStack as FrameStack, HideEntries as HideEntries
from .envs.games.seats import Seats as Seats
from .run.games.self_play import OpponentPool as OpponentPool
from .run.early_stopping import EarlyStopping as EarlyStopping
from .trackers.callbacks import WandB as WandB, MLflow as MLflow
from .config.schedules import linear as linear, exponential as exponential

# Users need it to extend the trainer.
from .algorithms.core.on_policy import OnPolicy as OnPolicy, Samples as Samples
from .algorithms.core.off_policy import OffPolicy as OffPolicy, critic_metrics as critic_metrics
from .algorithms.core.algorithm import Recurrent as Recurrent
from .algorithms.core.learner import (
    Metrics as Metrics,
    Sizes as Sizes,
    configurable as configurable,
)
from .algorithms.core.clock import Clock as Clock
from .algorithms.core.losses import (
    check_shapes as check_shapes,
    standardized as standardized,
    td_loss as td_loss,
)
from .algorithms.core.temperature import Temperature as Temperature
from .curiosity.base import Curiosity as Curiosity
from .experience.batches import Batch as Batch
from .experience.ring import Experience as Experience
from .experience.samplers import Windows as Windows
from .networks.layers import Activation as Activation, UnitScale as UnitScale, mlp as mlp
from .networks.critics import QFunctions as QFunctions
from .networks.distributions import Distribution as Distribution
from .networks.heads import (
    Head as Head,
    StochasticHead as StochasticHead,
    SoftHead as SoftHead,
    DeterministicHead as DeterministicHead,
    QHead as QHead,
)
from .networks.optimizer import Optimizer as Optimizer
from .networks.target import Target as Target
from .config.setting_types import (
    FIXED as FIXED,
    Count as Count,
    CountOrZero as CountOrZero,
    Fraction as Fraction,
    NonNegative as NonNegative,
    Positive as Positive,
    Range as Range,
    Scheduled as Scheduled,
)
