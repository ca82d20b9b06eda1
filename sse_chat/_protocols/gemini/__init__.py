"""The Gemini generateContent protocol, which the Gemini API and Vertex AI implement."""
