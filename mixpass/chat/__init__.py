"""From messages to token ids, and from tokens back to text, reasoning and tool calls. It knows nothing of HTTP.

A command or an API fills in `params`, hands them to an `InputProcessor`, queues the requests of the `Choice`s that it
gets, and reads each choice after every step that advanced its request.
"""
