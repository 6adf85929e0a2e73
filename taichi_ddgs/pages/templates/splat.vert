// render/project.py and render/footprint.py in GLSL. Spark's own shader has no exact projection for 3D Gaussians and no
// filter for 2D ones, and it clips the large splats that form walls and skies.
precision highp float;
precision highp int;
precision highp usampler2DArray;
#include <splatDefines>

// Spark sets these.
uniform vec2 renderSize;
uniform mat3 renderToViewBasis;
uniform vec3 renderToViewPos;
uniform highp usampler2D ordering;
uniform usampler2DArray extSplats, extSplats2;

uniform float nearDepth, filterVariance;
uniform vec2 alphaRange;
uniform int flatCount;
uniform bool isExact, isAntialiased, showsDimension;
uniform vec3 colour2d, colour3d;

out vec2 whitenedOffset;
flat out vec4 splatColour;
flat out vec4 depthModel; // the slope of inverse depth in whitened coordinates, the thickness, and the centre's depth

const float MIN_DETERMINANT = 0.01; // below it, the outline is too close to a parabola to bound

// Gram-Schmidt on the rows of a square root of the 2D covariance: the shear, and the variances of x and y.
vec3 orthogonaliseRows(vec3 xRow, vec3 yRow, float variance, out vec3 xResidual) {
  float yVariance = dot(yRow, yRow) + variance;
  float shear = dot(xRow, yRow) / yVariance;
  xResidual = xRow - shear * yRow;
  return vec3(shear, dot(xResidual, xResidual) + variance * (1.0 + shear * shear), yVariance);
}

// As in render/shading.py, but for each splat instead of each pixel, and so without outlines.
vec3 shadeDimension(vec3 colour, vec3 normal, bool isFlat) {
  vec3 hue = isFlat ? colour2d : colour3d;
  float lightCosine = dot(normal, vec3(-0.36, 0.48, -0.8));
  float brightness = sqrt(min(dot(colour, vec3(0.3, 0.59, 0.11)), 1.0));
  float highlight = 0.2 * pow(max(lightCosine, 0.0), 6.0);
  return hue * (0.7 + 0.38 * lightCosine) * (0.86 + 0.18 * brightness) + highlight * (1.0 - hue);
}

void main() {
  gl_Position = vec4(0.0, 0.0, 2.0, 1.0); // outside the clip volume
  uint index = texelFetch(ordering, ivec2((gl_InstanceID >> 2) & 4095, gl_InstanceID >> 14), 0)[gl_InstanceID & 3];
  if (index == 0xffffffffu) return;
  ivec3 texel = splatTexCoord(int(index));
  vec3 centre, scales;
  vec4 quaternion, colour;
  unpackSplatExt(texelFetch(extSplats, texel, 0), texelFetch(extSplats2, texel, 0), centre, scales, quaternion, colour);
  if (colour.a <= alphaRange.x) return;
  bool isFlat = int(index) < flatCount;
  vec3 shortestAxis = scales.x < min(scales.y, scales.z) ? vec3(1, 0, 0) : scales.y < scales.z ? vec3(0, 1, 0) : vec3(0, 0, 1);
  if (isFlat) scales *= 1.0 - shortestAxis;

  // Camera coordinates have x right, y up and z forward. Pixel coordinates start at the viewport's centre.
  mat3 flipZ = mat3(1, 0, 0, 0, 1, 0, 0, 0, -1);
  centre = flipZ * (renderToViewBasis * centre + renderToViewPos);
  mat3 axes = flipZ * renderToViewBasis * quaternionToMatrix(quaternion);
  vec2 halfSize = 0.5 * renderSize;
  vec2 focal = halfSize * vec2(projectionMatrix[0][0], projectionMatrix[1][1]);
  vec2 principal = -halfSize * projectionMatrix[2].xy;
  mat3 axisRows = transpose(axes);

  float cutoff = 2.0 * log(colour.a / alphaRange.x);
  if (centre.z + (isExact ? sqrt(cutoff) * length(axisRows[2] * scales) : 0.0) <= nearDepth) return;
  float z = abs(centre.z) > 1e-3 * length(centre) ? centre.z : 1e-3 * length(centre);
  vec2 slope = centre.xy / z;
  vec2 pixel = slope * focal + principal;
  vec2 jacobianSlope = isExact ? slope : (clamp(pixel, -1.3 * halfSize, 1.3 * halfSize) - principal) / focal;
  vec3 zRow = axisRows[2] * scales / z;
  vec3 xRow = focal.x * (axisRows[0] * scales / z - jacobianSlope.x * zRow);
  vec3 yRow = focal.y * (axisRows[1] * scales / z - jacobianSlope.y * zRow);

  float variance = max(filterVariance, 1e-6);
  vec3 xResidual;
  vec3 factors = orthogonaliseRows(xRow, yRow, variance, xResidual);
  vec2 sigmas = sqrt(factors.yz);
  if (isAntialiased) colour.a *= length(cross(xRow, yRow)) / (sigmas.x * sigmas.y);
  mat2 pixelFromWhitened = mat2(sigmas.x, 0.0, factors.x * sigmas.y, sigmas.y);

  vec2 whitenedSlope = vec2(0.0);
  float thickness = 0.0;
  if (isExact) {
    float depthVariance = min(variance, 0.01 + 10.0 * dot(zRow, zRow));
    vec3 depthFactors = orthogonaliseRows(xRow, yRow, depthVariance, xResidual);
    float zAlongY = dot(zRow, yRow) / depthFactors.z;
    vec3 zResidual = zRow - zAlongY * yRow;
    float slopeX = (dot(zResidual, xResidual) + depthVariance * zAlongY * depthFactors.x) / depthFactors.y;
    vec2 depthSlope = vec2(slopeX, zAlongY - depthFactors.x * slopeX);
    zResidual -= slopeX * xResidual;
    thickness = dot(zResidual, zResidual) + depthVariance * dot(depthSlope, depthSlope);
    whitenedSlope = depthSlope * pixelFromWhitened;
  }

  // In whitened coordinates u, the outline is k·|u|² = cutoff·(1 - whitenedSlope·u)².
  float k = 1.0 - cutoff * thickness;
  float determinant = k - cutoff * dot(whitenedSlope, whitenedSlope);
  vec2 corner;
  if (determinant > MIN_DETERMINANT) {
    if (z <= 0.0) return;
    vec2 majorAxis = dot(whitenedSlope, whitenedSlope) > 1e-12 ? normalize(whitenedSlope) : vec2(1.0, 0.0);
    vec2 offset = position.xy * vec2(sqrt(cutoff * k) / determinant, sqrt(cutoff / determinant));
    whitenedOffset = offset.x * majorAxis + offset.y * vec2(-majorAxis.y, majorAxis.x) - cutoff / determinant * whitenedSlope;
    corner = pixel + pixelFromWhitened * whitenedOffset;
  } else {
    // It covers the viewport, unless the ellipsoid lies outside one of the frustum's sides.
    for (int side = 0; side < 4; side++) {
      int axis = side >> 1;
      float direction = float(2 * (side & 1) - 1);
      float edgeSlope = (direction * (halfSize[axis] + 2.0) - principal[axis]) / focal[axis];
      float extent = sqrt(cutoff) * length((axisRows[axis] - edgeSlope * axisRows[2]) * scales);
      if (direction * (centre[axis] - edgeSlope * centre.z) > extent) return;
    }
    corner = position.xy * halfSize;
    vec2 offset = corner - pixel;
    whitenedOffset = vec2(offset.x - factors.x * offset.y, offset.y) / sigmas;
  }

  colour.rgb = max(colour.rgb, 0.0);
  if (showsDimension) {
    vec3 normal = axes * shortestAxis;
    colour.rgb = shadeDimension(colour.rgb, faceforward(normal, centre, normal), isFlat);
  }
  splatColour = colour;
  depthModel = vec4(whitenedSlope, thickness, z);
  gl_Position = vec4(corner / halfSize, 0.0, 1.0);
}
