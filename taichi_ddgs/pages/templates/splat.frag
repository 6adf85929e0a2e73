// `intersect_splat` and `compute_alpha` of render/pixel.py in GLSL.
precision highp float;

uniform float nearDepth;
uniform vec2 alphaRange;

in vec2 whitenedOffset;
flat in vec4 splatColour;
flat in vec4 depthModel;
out vec4 fragColor;

void main() {
  float quadratic = dot(whitenedOffset, whitenedOffset);
  float linear = 1.0 - dot(depthModel.xy, whitenedOffset);
  float denominator = linear * linear + depthModel.z * quadratic + 1e-18;
  float alpha = min(splatColour.a * exp(-0.5 * quadratic / denominator), alphaRange.y);
  if (alpha < alphaRange.x || depthModel.w * linear <= nearDepth * denominator) discard;
  fragColor = vec4(alpha * splatColour.rgb, alpha);
}
