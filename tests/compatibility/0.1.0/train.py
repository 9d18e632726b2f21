"""A batch job, exported by hvdnb from a notebook. Start it with one of:

    hvdnb run FILE
    mpiexec -n 2 python FILE
    srun --mpi=pmix python FILE

Each `# %% [N]` line begins a part of the notebook's cell N. Parts marked %%hvd run on the ranks.
The others run once, with variables of their own.
"""

import hvdnb

hvdnb.run_cells(__file__)  # Runs the parts below, and exits.

# %% [1] %hvd start --workers 2 --gpus none --env GREETING=hello

# %% [2]
import numpy as np
x = np.arange(16.0)[:, None] / 16

# %% [2] %hvd push x

# %% [3] %%hvd -o model,said
import os, keras
model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)])
model.compile(keras.optimizers.SGD(0.5), "mse")
hvdnb.fit(model, x, 3 * x, batch_size=8)
said = os.environ["GREETING"], hvd.size()

# %% [4]
print(*said, f'{model.get_weights()[0].item():.4f}')
