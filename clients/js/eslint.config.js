// Run from the repository's root (`npm run lint` does), so that it reaches the examples and the console too.

import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" },
  },
  { files: ["clients/js/test/**", "examples/*.mjs"], languageOptions: { globals: globals.node } },
];
