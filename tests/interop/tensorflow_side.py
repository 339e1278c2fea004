"""What real TensorFlow does for the GraphDef tests. Each runs in a process of its own."""

import numpy as np


def run_graphs(jobs):
    """For each (GraphDef bytes, fetched names, feeds by name): the results, or what went wrong."""
    import tensorflow as tf

    outcomes = {}
    for key, (data, fetches, feeds) in jobs.items():
        try:
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                tf.import_graph_def(tf.compat.v1.GraphDef.FromString(data), name="")
                feed_dict = {f"{name}:0": array for name, array in feeds.items()}
                results = session.run([f"{name}:0" for name in fetches], feed_dict)
            outcomes[key] = list(map(np.asarray, results))
        except (tf.errors.OpError, ValueError) as error:
            outcomes[key] = str(error)[:600]
    return outcomes


def frozen_graphs():
    """For each model: its frozen GraphDef's bytes, an input, and TensorFlow's outputs."""
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    images, volumes = (2, 16, 12, 3), (2, 6, 6, 6, 2)
    models = {
        "classifier": (_keras_model(keras, _classifier, images), images, (None, 16, 12, 3)),
        "segmenter": (_keras_model(keras, _segmenter, images), images, (None, None, None, 3)),
        "volumes": (_keras_model(keras, _volumes, volumes), volumes, (None, 6, 6, 6, 2)),
        "raw-ops": (lambda x: _raw_ops(tf, x), (2, 6, 4, 4), (None, None, 4, 4)),
    }
    frozen = {}
    for name, (model, shape, declared) in models.items():
        spec = tf.TensorSpec(declared, name="x")
        traced = tf.function(model, autograph=False).get_concrete_function(spec)
        function = convert_variables_to_constants_v2(traced)
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        results = zip(function.outputs, function(tf.constant(x)), strict=True)
        outputs = {tensor.op.name: value.numpy() for tensor, value in results}
        frozen[name] = function.graph.as_graph_def().SerializeToString(), x, outputs
    return frozen


def _keras_model(keras, body, shape):
    x = keras.Input(shape[1:] if body is not _segmenter else (None, None, shape[-1]))
    model = keras.Model(x, body(keras.layers, x))
    # Fresh biases and normalisations do nothing, which would hide a mistake in them.
    generator = np.random.default_rng(1)
    model.set_weights([w + generator.uniform(0, 0.1, w.shape) for w in model.get_weights()])
    return model


def _classifier(layers, x):
    x = layers.Conv2D(8, 3, strides=2)(layers.ZeroPadding2D(1)(layers.Rescaling(0.5, 0.1)(x)))
    x = layers.ReLU(6)(layers.BatchNormalization()(x))
    y = layers.SeparableConv2D(8, 3, padding="same", activation="hard_swish")(x)
    gate = layers.Dense(8, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    x = layers.Add()([x, layers.Multiply()([y, gate])])
    pools = [layers.MaxPooling2D(3, 2, "same")(x), layers.AveragePooling2D(3, 2, "same")(x)]
    x = layers.Dropout(0.5)(layers.LayerNormalization()(layers.Concatenate()(pools)))
    return layers.Dense(5, activation="softmax")(layers.Flatten()(x))


def _segmenter(layers, x):
    x = layers.Conv2D(4, 3, padding="same", dilation_rate=2, activation="gelu")(x)
    x = layers.DepthwiseConv2D(3, padding="same", dilation_rate=3, activation="silu")(x)
    x = layers.Conv2DTranspose(4, 3, 2, "same")(layers.MaxPooling2D()(x))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.LeakyReLU(0.1)(x))
    return layers.Cropping2D(((1, 2), (0, 1)))(
        layers.UpSampling2D()(layers.GroupNormalization(2)(x))
    )


def _volumes(layers, x):
    x = layers.MaxPooling3D()(layers.Conv3D(4, 3, padding="same", activation="elu")(x))
    x = layers.AveragePooling3D(2)(layers.Conv3DTranspose(4, 2, 2)(x))
    return layers.Conv1D(2, 3, padding="causal", dilation_rate=2)(layers.Reshape((-1, 4))(x))


def _raw_ops(tf, x):
    v1, vector = tf.compat.v1, tf.constant([0.5, 1.0, 1.5, 2.0])
    corners = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    resizes = (v1.image.resize_bilinear, v1.image.resize_nearest_neighbor)
    functions = (tf.nn.selu, tf.nn.softplus, tf.nn.softsign, tf.nn.log_softmax, tf.math.reciprocal)
    first = tf.transpose(x, [0, 3, 1, 2])
    return [
        *(resize(x, (11, 3), **mode) for resize in resizes for mode in corners),
        *(function(x) for function in functions),
        *(tf.pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]], mode) for mode in ("REFLECT", "SYMMETRIC")),
        *tf.split(x, 2, 1),
        *tf.split(x, [1, -1], 3),
        *tf.unstack(x, axis=2),
        v1.nn.fused_batch_norm(x, vector, -vector, vector, vector, is_training=False)[0],
        v1.nn.fused_batch_norm(x, vector, -vector)[0],
        tf.nn.bias_add(first, vector, "NCHW"),
        tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [1, 0], [0, 0]]),
        tf.nn.atrous_conv2d(x, tf.ones((3, 3, 4, 2)), 2, "SAME"),
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        x[1, ..., None, ::-2],
        tf.slice(x, [0, 1, 0, 2], [-1, 3, 2, -1]),
        tf.tile(x, [1, 2, 1, 3]),
        tf.reshape(x, [tf.reduce_prod(tf.shape(x)[:2]), -1]),
        tf.range(tf.size(x), tf.rank(x), -7),
        tf.math.divide_no_nan(x, tf.round(x)),
        tf.add_n([x, tf.ones_like(x), tf.clip_by_value(x, 0, 1)]),
        v1.where(x[:, 0, 0, 0] > 0, x, -x),
        tf.raw_ops.Div(x=tf.cast(x * 9, tf.int32), y=-2),
    ]
